"""The base class of proposers, and the two whose boxes do not depend on the image."""

from collections.abc import Sequence
from typing import override

import torch
from PIL import Image
from torch import Tensor

from captioner.errors import UserError
from captioner.registry import register
from captioner.vision.images import ImageSource
from captioner.vision.region_file import RegionFile

_MAX_GRID_SIZE = 64
MAX_BOXES = _MAX_GRID_SIZE**2


def validate_box_count(key: str, count: int) -> None:
    """Raise `UserError` unless `count`, the value of the config `key`, is a supported number of boxes per image."""
    if not 1 <= count <= MAX_BOXES:
        raise UserError(f"{key} must be from 1 to {MAX_BOXES}; got {count}.")


class Proposer:
    """Chooses the R - 1 boxes of each image. The extractor prepends the whole image as region 0.

    A subclass implements `propose`, and overrides the other methods as it needs.
    """

    region_file: RegionFile | None = None  # set if the boxes are looked up by the image's name

    def pin_options(self) -> dict[str, str]:
        """Return the constructor options that resolve what the config leaves open, such as the weights' commit."""
        return {}

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """Load any weights onto `device` in `dtype`. It is called once, and only if an image needs boxes."""

    def prepare(self, image: Image.Image, source: ImageSource) -> Tensor:
        """Return the input of `propose` for `image`, which was decoded from `source`. It runs in a loader thread."""
        return torch.empty(0)

    def propose(self, prepared: Sequence[Tensor]) -> Tensor:
        """Return [B, R - 1, 4] boxes on the CPU for the B results of `prepare` in `prepared`.

        A box is x0, y0, x1, y1 as fractions of the image. An image with fewer boxes is padded with rows of NaN.
        """
        raise NotImplementedError


@register("regions", "whole")
class Whole(Proposer):
    """Proposes no boxes, so the whole image is the only region."""

    @override
    def propose(self, prepared: Sequence[Tensor]) -> Tensor:
        return torch.empty(len(prepared), 0, 4)


@register("regions", "grid")
class Grid(Proposer):
    """Proposes the cells of a uniform `size` x `size` grid, in row-major order."""

    def __init__(self, size: int) -> None:
        if not 1 <= size <= _MAX_GRID_SIZE:
            raise UserError(f"regions.size must be from 1 to {_MAX_GRID_SIZE}; got {size}.")
        corners = torch.cartesian_prod(torch.arange(size), torch.arange(size)).flip(1)
        self.cells = torch.cat([corners, corners + 1], dim=1) / size

    @override
    def propose(self, prepared: Sequence[Tensor]) -> Tensor:
        return self.cells.expand(len(prepared), -1, -1)
