"""Visualization of phrases and their boxes."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from captioner.grounding.phrases import Phrase
from captioner.grounding.region_captions import RegionCaption
from captioner.vision.fonts import load_font
from captioner.vision.images import ImageSource, load_image

_PALETTE = (
    "#ff5c5c",
    "#4dc3ff",
    "#ffd23f",
    "#5ee08a",
    "#d68cff",
    "#ff9a3d",
    "#ff8fc7",
    "#b4e03c",
    "#9aa7ff",
    "#3fe0d0",
)
_BACKGROUND_COLOR = "#16181d"
_MIN_WIDTH, _MAX_WIDTH, _MAX_IMAGE_HEIGHT = 560, 1200, 2400  # pixels


def draw(image: ImageSource, phrases: Sequence[Phrase | RegionCaption]) -> Image.Image:
    """Return `image` with the boxes of `phrases` outlined, above the phrases' text in the color of their boxes."""
    source = load_image(image)
    scale = min(min(max(source.width, _MIN_WIDTH), _MAX_WIDTH) / source.width, _MAX_IMAGE_HEIGHT / source.height)
    resized = source.resize((max(1, round(source.width * scale)), max(1, round(source.height * scale))))
    width = max(resized.width, _MIN_WIDTH)
    font_size = width // 30
    font = load_font(font_size)
    boxes = dict.fromkeys(phrase.box for phrase in phrases)
    colors = {box: _PALETTE[index % len(_PALETTE)] for index, box in enumerate(boxes)}

    labels, x, y = [], float(font_size), resized.height + font_size * 0.7
    for phrase in phrases:
        for word in phrase.phrase.split():
            if x > font_size and x + font.getlength(word) > width - font_size:
                x, y = font_size, y + font_size * 1.4
            labels.append(((x, y), word, colors[phrase.box]))
            x += font.getlength(f"{word} ")
        if isinstance(phrase, RegionCaption):  # region captions do not form one sentence, so they are spaced apart
            x += font_size * 0.6

    canvas = Image.new("RGB", (width, round(y + font_size * 2)), _BACKGROUND_COLOR)
    canvas.paste(resized)
    drawing = ImageDraw.Draw(canvas)
    for box, color in colors.items():
        x0, y0, x1, y1 = (coordinate * scale for coordinate in box)
        drawing.rectangle((x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)), outline=color, width=max(2, font_size // 5))
    for position, word, color in labels:
        drawing.text(position, word, color, font)
    return canvas
