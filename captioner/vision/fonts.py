"""The font for text that is drawn on images."""

from importlib.resources import files

from PIL import ImageFont


def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Return Roboto Medium at `size` pixels. Pillow's default font has no accented characters."""
    return ImageFont.truetype(str(files("font_roboto") / "files" / "Roboto-Medium.ttf"), size)
