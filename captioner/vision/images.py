"""Decodes and validates images. This module does not import torch, so dataset readers can use it."""

import io
import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image, UnidentifiedImageError

from captioner.errors import UserError, format_list
from captioner.vision.color import convert_to_srgb, get_color_transform
from captioner.vision.memory_budget import PixelBudget

ImageSource = str | os.PathLike[str] | bytes | Image.Image  # bytes are the content of an image file

MAX_PIXELS = 150_000_000
MAX_SIDE = 250_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SKIP_BAD_HINT = "Replace them, or set data.skip_bad=true."

# Resizing a narrow image widens it to the network's input first, so it is budgeted at this width or more.
_MIN_BUDGET_WIDTH = 512
_BUDGET = PixelBudget(MAX_PIXELS)
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# glibc keeps freed blocks of up to 32 MiB in the arena of the thread that allocated them, so with Pillow's 16 MiB
# blocks every thread would retain a whole image. Larger blocks go back to the operating system.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 * 2**20))
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # about damaged EXIF tags


class BadImageError(UserError):
    """An image failed to decode. `reason` is the cause, and `summary` is the image's name with the cause."""

    def __init__(self, source: ImageSource, reason: str) -> None:
        self.reason = reason
        name = f"<{len(source):,} bytes>" if isinstance(source, bytes) else get_path(source) or "<PIL image>"
        self.summary = f"{name}: {reason}"
        super().__init__(f"Cannot read the image {self.summary}. Replace or exclude it.")


def get_path(source: ImageSource) -> Path | None:
    """Return the path of `source`, or None if it is an in-memory image."""
    return Path(source) if isinstance(source, str | os.PathLike) else None


@contextmanager
def open_image(source: ImageSource, min_side: int | None = None) -> Iterator[Image.Image]:
    """Yield `source` as an upright 8-bit sRGB image with no metadata, with transparency composited on white.

    All threads together hold at most `MAX_PIXELS` open pixels, and others wait. The image is closed when the block
    exits, so reduce it inside the block. With `min_side`, a JPEG is decoded at the smallest scale that keeps both sides
    at least that long. Raises `BadImageError` if `source` cannot be decoded.
    """
    with _open_header(source) as encoded:
        with _translate_errors(source):
            if min_side is not None and encoded is not source:
                encoded.draft(None, (min_side, min_side))
            encoded.load()  # Pillow applies a TIFF's orientation here, and finds a PNG's trailing EXIF chunk
            transposition, image = _read_transposition(encoded), convert_to_srgb(encoded)
            if encoded is not source:
                encoded.close()
            if transposition is not None:
                image = image.transpose(transposition)
        with closing(image):
            yield image


def load_image(source: ImageSource) -> Image.Image:
    """Return the full-size image that `open_image` yields. It is outside the memory budget, so hold one at a time."""
    with open_image(source) as image:
        return image.copy()


def load_thumbnail(source: ImageSource, max_side: int) -> Image.Image:
    """Return the upright sRGB image of `source`, reduced if necessary so that no side exceeds `max_side` pixels."""
    with open_image(source, min_side=2 * max_side) as image:
        image.thumbnail((max_side, max_side))
        return image.copy()


def read_image_size(source: ImageSource) -> tuple[int, int]:
    """Return the width and height of `source` after its EXIF rotation."""
    with open_image(source) as image:
        return image.size


def needs_color_conversion(source: ImageSource) -> bool:
    """Return whether the ICC profile of `source` changes its pixels. It is False if the header cannot be read."""
    try:
        with _open_header(source) as encoded:
            return get_color_transform(encoded) is not None
    except BadImageError:
        return False


@contextmanager
def _open_header(source: ImageSource) -> Iterator[Image.Image]:
    """Yield `source` undecoded, once its size is checked and its pixels are reserved in the memory budget."""
    with ExitStack() as stack:
        with _translate_errors(source):
            if isinstance(source, Image.Image):
                stream: Image.Image | IO[bytes] = source
            elif isinstance(source, bytes):
                stream = io.BytesIO(source)
            else:
                # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if EXIF rotates it.
                stream = file = stack.enter_context(Path(source).open("rb"))
                file.peek()  # threads parse headers one at a time, so the first read happens before that
            encoded: Image.Image

            def count_pixels() -> int:
                nonlocal encoded
                encoded = stream if isinstance(stream, Image.Image) else Image.open(stream, formats=FORMATS)
                width, height = encoded.size
                if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
                    raise ValueError(
                        f"it is {width}x{height}, and the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
                    )
                return max(min(width, height), _MIN_BUDGET_WIDTH) * max(width, height)

            stack.enter_context(_BUDGET.reserve(count_pixels))
        if encoded is not source:
            stack.callback(encoded.close)
        yield encoded


@contextmanager
def _translate_errors(source: ImageSource) -> Iterator[None]:
    """Raise `BadImageError` for any error in reading `source`. `MemoryError` propagates, as the image may be valid."""
    try:
        yield
    except MemoryError:
        raise
    except UnidentifiedImageError as error:
        raise BadImageError(source, f"it is not one of {', '.join(FORMATS)}") from error
    except Exception as error:  # Pillow's parsers raise many types on damaged input
        reason = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise BadImageError(source, reason) from error


def _read_transposition(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that makes `image` upright, or None if it has no readable EXIF orientation.

    `ImageOps.exif_transpose` also serializes every other tag again, which fails if one has the wrong type.
    """
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, ValueError, TypeError, struct.error):
        return None


def find_image_error(source: ImageSource) -> BadImageError | None:
    """Decode `source` completely, and return the resulting error, or None if the image is valid."""
    try:
        read_image_size(source)
    except BadImageError as error:
        return BadImageError(source, error.reason)  # the original's traceback would keep the pixels alive
    return None


def find_image_errors(sources: Iterable[ImageSource]) -> list[BadImageError | None]:
    """Return `find_image_error` of each of `sources`, which are decoded in a thread pool."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(find_image_error, sources))


def build_bad_images_error(sources: Iterable[ImageSource], hint: str) -> UserError:
    """Return an error that lists all of `sources` that fail to decode, and ends with the remedy `hint`.

    Call it after the first failure, so that the user can fix every image before retrying.
    """
    summaries = [error.summary for error in find_image_errors(sources) if error]
    return UserError(f"Cannot read {len(summaries)} of the images:\n{format_list(summaries, len(summaries))}\n{hint}")
