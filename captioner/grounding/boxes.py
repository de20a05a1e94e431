"""Boxes in pixel and relative coordinates, and their overlaps."""

from collections.abc import Sequence

import torch
from torch import Tensor

Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in the pixels of the upright image


def to_pixel_boxes(boxes: Tensor, size: tuple[int, int]) -> list[Box]:
    """Return the relative `boxes` [R, 4] in the pixels of an image of `size` (width, height), to one decimal."""
    scaled = (boxes.cpu().double() * torch.tensor([*size, *size])).round(decimals=1)
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in scaled.tolist()]


def to_relative_boxes(boxes: Sequence[Sequence[float]], size: tuple[int, int]) -> Tensor:
    """Return the pixel `boxes` as fractions [R, 4] of an image of `size` (width, height), clamped to the image."""
    return (torch.tensor(boxes, dtype=torch.float32) / torch.tensor([*size, *size])).clamp(0, 1)


def compute_overlaps(first_boxes: Tensor, second_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pair's intersection over union, and its intersection over the smaller area.

    Both have a row for each of `first_boxes` and a column for each of `second_boxes`.
    """
    first, second = first_boxes[:, None], second_boxes[None]
    extents = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    intersection = extents.clamp(min=0).prod(-1)
    first_area, second_area = ((boxes[..., 2:] - boxes[..., :2]).prod(-1).clamp(min=1e-9) for boxes in (first, second))
    return intersection / (first_area + second_area - intersection), intersection / first_area.minimum(second_area)
