"""Crops, resizes and normalizes decoded images for a network."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captioner.vision.color import split_into_strips


def crop_image(image: Image.Image, box: Iterable[float]) -> Image.Image:
    """Return the part of `image` in `box` (x0, y0, x1, y1 in pixels), rounded to whole pixels and at least 1x1."""
    x0, y0, x1, y1 = map(round, box)
    x0, y0 = min(x0, image.width - 1), min(y0, image.height - 1)
    return image.crop((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)))


def resize_image(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Tensor:
    """Return the RGB `image` as [H, W, 3] uint8, stretched to `size` (width, height) and never cropped.

    Bilinear and bicubic downsampling use torch, which is several times as fast as Pillow and differs only in rounding.
    """
    if resample.name not in ("BILINEAR", "BICUBIC") or image.width * image.height <= size[0] * size[1]:
        return torch.from_numpy(np.array(image.resize(size, resample)))
    array = np.empty((image.height, image.width, 3), np.uint8)
    for box in split_into_strips(image):  # converting the whole image at once makes two more copies of it
        array[box[1] : box[3]] = np.asarray(image.crop(box))
    pixels = torch.from_numpy(array)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(pixels, size[::-1], mode=resample.name.lower(), antialias=True)
    return resized[0].permute(1, 2, 0).contiguous()


def normalize_pixels(pixels: Tensor, mean: Iterable[float], std: Iterable[float]) -> Tensor:
    """Return the [B, H, W, 3] uint8 `pixels` as [B, 3, H, W] floats, standardized per channel.

    `mean` and `std` are on the scale 0 to 1. The memory format stays channels-last, in which convolutions are faster.
    """
    offset, scale = (torch.tensor(list(values), device=pixels.device) * 255 for values in (mean, std))
    return pixels.float().sub_(offset).div_(scale).permute(0, 3, 1, 2)
