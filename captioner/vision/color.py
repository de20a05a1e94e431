"""Converts an image of any mode and ICC profile to 8-bit sRGB."""

import io
import itertools
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_STRIP_PIXELS = 1_000_000  # conversion runs on strips of this size, so its temporaries stay small
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_SRGB_TOLERANCE = 2  # in 8-bit levels; vendors' sRGB profiles differ from each other by rounding
_PROBE_LEVELS = (0, 4, 8, 16, 32, 64, 96, 128, 160, 192, 224, 255)


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return `image` as a new 8-bit sRGB image with no metadata, with transparency composited on white."""
    transform = get_color_transform(image)
    if image.mode == "RGB" and transform is None and not image.has_transparency_data:
        output = image.copy()
        output.info.clear()
        return output
    boxes = split_into_strips(image)
    white_level = _find_white_level(image, boxes)
    output = Image.new("RGB", image.size)
    for box in boxes:
        output.paste(_convert_strip(image.crop(box), white_level, transform), box)
    return output


def split_into_strips(image: Image.Image) -> list[tuple[int, int, int, int]]:
    """Return the boxes of full-width strips that tile `image`, from top to bottom."""
    row_count = max(1, _STRIP_PIXELS // image.width)
    return [(0, top, image.width, min(top + row_count, image.height)) for top in range(0, image.height, row_count)]


def get_color_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the ICC profile of `image` to sRGB. Only the header of `image` is read.

    The result is None if the profile is absent, equivalent to sRGB, damaged, or for another color space than the image.
    """
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes) or image.mode in ("LAB", "HSV"):
        return None
    is_gray = image.mode not in ("P", "PA") and Image.getmodebase(image.mode) == "L"
    return _build_transform(profile, "CMYK" if image.mode == "CMYK" else "L" if is_gray else "RGB")


@lru_cache(maxsize=16)
def _build_transform(profile_bytes: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform of `mode` pixels from `profile_bytes` to sRGB, or None if it is unusable or the identity."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        if _PROFILE_MODES.get(profile.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    colors = list(itertools.product(_PROBE_LEVELS, repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colors), 1), np.array(colors, np.uint8).tobytes())
    converted, unconverted = (np.asarray(image, int)[0] for image in (transform.apply(probe), probe.convert("RGB")))
    black, white = converted[[-1, 0] if mode == "CMYK" else [0, -1]]
    if not black.max() < 128 < white.min():  # the profile parses, but its curves or primaries are damaged
        return None
    return transform if np.abs(converted - unconverted).max() > _SRGB_TOLERANCE else None


def _find_white_level(image: Image.Image, boxes: list[tuple[int, int, int, int]]) -> float | None:
    """Return the sample value of white in an integer or float `image` tiled by `boxes`, or None for other modes."""
    if image.mode.startswith("I;16"):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    peak = max(float(_read_samples(image.crop(box)).max()) for box in boxes)
    return next((level for level in (1, 255, 65535) if peak <= level), peak)


def _read_samples(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32))


def _convert_strip(
    strip: Image.Image, white_level: float | None, transform: ImageCms.ImageCmsTransform | None
) -> Image.Image:
    """Return `strip` in RGB: scaled by `white_level`, mapped by `transform`, then composited on white."""
    if white_level is not None:  # Pillow's own conversion clips at 255, which turns a 16-bit image white
        strip = Image.fromarray((_read_samples(strip) * (255 / white_level)).round().clip(0, 255).astype(np.uint8))
    if strip.mode == "La":  # Pillow converts it to nothing else
        strip = strip.convert("LA")
    if not strip.has_transparency_data:
        return transform.apply(strip.convert(transform.input_mode)) if transform else strip.convert("RGB")
    strip = strip.convert("RGBA")
    if transform:
        alpha, strip = strip.getchannel("A"), transform.apply(strip.convert(transform.input_mode))
        strip.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB")
