"""Converts the images that the Python API accepts to the sources that the extractor reads."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, TypeGuard

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captioner.errors import UserError
from captioner.vision.image_files import find_images
from captioner.vision.images import ImageSource

ImageInput = ImageSource | bytearray | memoryview | IO[bytes] | np.ndarray | Tensor
Images = ImageInput | Iterable[ImageInput]  # a path may also be a directory, and a 4-D array or tensor is a batch

_CHANNEL_COUNTS = (1, 3, 4)
_FLOAT_TOLERANCE = 0.01  # rounding may take a value slightly out of [0, 1]


def is_single_image(images: object) -> TypeGuard[ImageInput]:
    """Return whether `images` is one image, as opposed to a directory, a batch or another iterable of images."""
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(images)  # noqa: PTH112 (pathlib's raises for a name that is too long)
    if isinstance(images, np.ndarray) and images.dtype.kind in "OU":  # a column of paths or images
        return False
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim != 4
    return isinstance(images, bytes | bytearray | memoryview | Image.Image) or hasattr(images, "read")


def list_images(images: Images) -> list[ImageInput]:
    """Return the individual images in `images`: the files of a directory, or the items of a batch or iterable."""
    if isinstance(images, str | os.PathLike):
        return list(find_images([Path(images)]))
    if is_single_image(images) or not isinstance(images, Iterable):
        return [images]
    return list(images)  # type: ignore[arg-type]


def list_sources(images: Images) -> list[ImageSource]:
    """Return the source of each image in `images`, in order."""
    return [convert_to_source(image) for image in list_images(images)]


def convert_to_source(image: Any) -> ImageSource:
    """Return one `image` as a path, encoded bytes or a PIL image. A seekable file object is read from its start."""
    if isinstance(image, str | os.PathLike | bytes | Image.Image):
        return image
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray | Tensor):
        return _convert_array(image)
    if not hasattr(image, "read"):
        raise UserError(
            "An image must be a path, a PIL image, bytes, a binary file object, a NumPy array or a tensor; "
            f"got {type(image).__name__}."
        )
    try:
        if hasattr(image, "seekable") and image.seekable():
            image.seek(0)
        content = image.read()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the file object {image!r}: {error}. Open it with mode 'rb'.") from error
    if not isinstance(content, bytes):
        raise UserError(f"The file object {image!r} returned {type(content).__name__}. Open it with mode 'rb'.")
    return content


def _convert_array(array: np.ndarray | Tensor) -> Image.Image:
    """Return the PIL image of an [H, W], [H, W, C] or [C, H, W] `array` of gray, RGB or RGBA values."""
    if isinstance(array, Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    shape = list(array.shape)
    channel_axes = [axis for axis in (0, 2) if array.ndim == 3 and shape[axis] in _CHANNEL_COUNTS]
    if len(channel_axes) == 2:
        raise UserError(f"The shape {shape} is ambiguous: it may be [H, W, C] or [C, H, W]. Pass a PIL image.")
    if array.size == 0 or not (array.ndim == 2 or channel_axes):
        raise UserError(
            f"An image must have the shape [H, W], [H, W, C] or [C, H, W], with C = 1, 3 or 4; got {shape}. "
            "A batch has four dimensions, and is not put in a list."
        )
    pixels = _convert_to_uint8(np.moveaxis(array, channel_axes[0], 2) if channel_axes else array[..., None])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _convert_to_uint8(array: np.ndarray) -> np.ndarray:
    """Return `array` scaled to uint8. Its dtype must determine the value of white."""
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return (array / np.float32(257)).round().astype(np.uint8)
    if array.dtype.kind not in "fb":
        raise UserError(f"An image's dtype must be uint8, uint16, bool or floating point; got {array.dtype}.")
    minimum, maximum = float(array.min()), float(array.max())
    if not -_FLOAT_TOLERANCE <= minimum <= maximum <= 1 + _FLOAT_TOLERANCE:
        raise UserError(
            f"A floating-point image must have values from 0 to 1; got {minimum:g} to {maximum:g}. "
            "Undo any normalization, and pass values from 0 to 255 as uint8."
        )
    return (array.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
