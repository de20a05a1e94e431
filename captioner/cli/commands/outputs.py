"""The `--overwrite` option, and the recognition of each kind of file that a command's `--out` writes.

Pictures carry a signature in their metadata. Other files are recognized by their structure.
"""

import argparse
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from captioner.evaluation.result_files.recognition import has_keys, read_json_or_none
from captioner.storage.files import open_atomic
from captioner.storage.overwriting import check_output_path

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".pdf": "PDF"}
_PICTURE_SIGNATURE = "captioner phrase picture"
_EXIF_SOFTWARE = 0x0131
_HEADER_BYTES = 4096


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace files that captioner did not write")


def check_out_option(arguments: argparse.Namespace, is_generated: Callable[[Path], bool]) -> None:
    """Raise UserError unless `arguments.out` is unset, new, recognized by `is_generated`, or may be overwritten."""
    if arguments.out is not None:
        check_output_path(arguments.out, is_generated, arguments.overwrite)


def save_picture(picture: "Image", path: Path) -> None:
    """Write `picture` to `path` atomically, with the signature that `is_picture` recognizes."""
    exif = picture.getexif()
    exif[_EXIF_SOFTWARE] = _PICTURE_SIGNATURE
    with open_atomic(path) as file:
        picture.save(file, PICTURE_FORMATS[path.suffix.lower()], exif=exif, producer=_PICTURE_SIGNATURE)


def is_picture(path: Path) -> bool:
    """Return whether `align` or `caption --regions` wrote `path`."""
    if path.suffix.lower() == ".pdf":
        return _PICTURE_SIGNATURE.encode("utf-16-be") in path.read_bytes()
    return _inspect_image(
        path, lambda image: image.getexif().get(_EXIF_SOFTWARE) == _PICTURE_SIGNATURE or _is_unsigned_picture(image)
    )


def is_animation(path: Path) -> bool:
    """Return whether `dream` wrote `path`."""
    from captioner.inference.dreaming import is_dream_animation

    return _inspect_image(path, is_dream_animation)


def is_report(path: Path) -> bool:
    """Return whether `report` wrote `path`."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return header.startswith(b"<!doctype html>") and b"'\">\n<title>captioner report</title>" in header


def is_embedding_file(path: Path) -> bool:
    """Return whether `embed` wrote `path`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == ["images.npy", "joint.npy"]
    except zipfile.BadZipFile:
        return False


def is_grounding_file(path: Path) -> bool:
    """Return whether `ground` wrote `path`."""
    return has_keys(read_json_or_none(path), "images", "phrases", "left_out_as_trained_on", "intervals")


def _inspect_image(path: Path, predicate: Callable[["Image"], bool]) -> bool:
    """Return `predicate` of the image in `path`, or False if it cannot be decoded."""
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG", "JPEG", "WEBP", "GIF"]) as image:
            return predicate(image)
    except Exception:  # Pillow's decoders raise many types for a damaged file.
        return False


def _is_unsigned_picture(image: "Image") -> bool:
    """Recognize a PNG from a version that wrote no signature, by its size and the exact colors of its legend."""
    if image.format != "PNG" or image.mode != "RGB" or image.info or not 560 <= image.width <= 1200:
        return False
    footer = image.crop((0, image.height - 8, image.width, image.height))
    colors = {color for _, color in image.getcolors(image.width * image.height) or ()}
    return footer.getcolors() == [(8 * image.width, (0x16, 0x18, 0x1D))] and (0xFF, 0x5C, 0x5C) in colors
