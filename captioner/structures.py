"""The tensors that components exchange.

Shapes everywhere: B images, N captions, R regions, T tokens, M real tokens of a batch, D width, V vocabulary, K beams.
True in a mask marks a real entry. These are NamedTuples because Lightning can move those to a device.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from captioner.text.vocabulary import PAD


class FeatureWidths(NamedTuple):
    """The number of leading columns of `Regions.features` in use: by the whole image, and by a box (0 if none)."""

    whole: int
    box: int


class Regions(NamedTuple):
    """The region features of a batch of images.

    Region 0 is the whole image: the backbone's own pooled output, which may lie in another space than the boxes'.
    """

    features: Tensor  # [B, R, D] in half precision; the narrower kind of region is padded with zeros
    boxes: Tensor  # [B, R, 4] x0, y0, x1, y1 as fractions of the upright image
    mask: Tensor  # [B, R]

    @staticmethod
    def concatenate(batches: Iterable["Regions"]) -> "Regions":
        """Return the images of all `batches`, which must have the same R and D, as one batch."""
        return Regions(*map(torch.cat, zip(*batches, strict=True)))

    def to(self, device: torch.device) -> "Regions":
        """Return the regions on `device`."""
        return Regions(*(tensor.to(device) for tensor in self))

    def pin_memory(self) -> "Regions":
        """Return a copy in page-locked memory."""
        return Regions(*(tensor.pin_memory() for tensor in self))

    def split(self, size: int) -> list["Regions"]:
        """Return consecutive batches of at most `size` images."""
        return [Regions(*batch) for batch in zip(*(tensor.split(size) for tensor in self), strict=True)]

    def select(self, index: slice | list[int] | Tensor) -> "Regions":
        """Return the images at `index`: a slice, a list of indices, or a tensor of indices or booleans."""
        return Regions(*(tensor[index] for tensor in self))

    def remove_padding(self) -> "Regions":
        """Return a batch of one image with only its real regions. Raise `ValueError` for any other batch size."""
        if len(self.mask) != 1:
            raise ValueError(f"remove_padding needs a batch of 1 image; got {len(self.mask)}.")
        return Regions(*(tensor[self.mask][None] for tensor in self))

    def select_whole_image(self, width: int) -> "Regions":
        """Return region 0 of each image, with its features padded or truncated to [B, 1, `width`]."""
        features, boxes, mask = (tensor[:, :1] for tensor in self)
        return Regions(torch.nn.functional.pad(features, (0, width - features.shape[-1])), boxes, mask)

    def isolate_regions(self, image_indices: Tensor, region_indices: Tensor) -> "Regions":
        """Return a batch whose image i has one region: region `region_indices[i]` of image `image_indices[i]`."""
        return Regions(*(tensor[image_indices, region_indices][:, None] for tensor in self))

    def isolate_boxes(self) -> "Regions":
        """Return a batch in which each real box is the only region of an image, in the order of the images."""
        image_indices, box_indices = self.mask[:, 1:].nonzero().unbind(1)
        return self.isolate_regions(image_indices, box_indices + 1)


class Captions(NamedTuple):
    """The captions of a batch of images."""

    tokens: Tensor  # [N, T] a caption's words, the end token, then padding
    owner: Tensor  # [N] the index of each caption's image in the batch

    @property
    def mask(self) -> Tensor:
        """The mask [N, T] of the real tokens."""
        return self.tokens != PAD

    def to(self, device: torch.device) -> "Captions":
        """Return the captions on `device`."""
        return Captions(*(tensor.to(device) for tensor in self))

    def get_token_indices(self) -> tuple[Tensor, ...]:
        """Return the caption index [M] and the position [M] of each entry of `tokens[mask]`."""
        return self.mask.nonzero(as_tuple=True)


class PaddedCaptions(Captions):
    """Captions whose padding is computed like any other token, so that M is N * T and no shape depends on a value.

    This is the layout of a CUDA graph. Generators are causal, so padding does not change a real token's logits.
    """

    @property
    def mask(self) -> Tensor:
        return torch.ones_like(self.tokens, dtype=torch.bool)

    def get_token_indices(self) -> tuple[Tensor, ...]:
        indices = torch.arange(self.tokens.numel(), device=self.tokens.device)
        return indices // self.tokens.shape[1], indices % self.tokens.shape[1]


class Batch(NamedTuple):
    """Images with their captions. Each image occurs once, however many captions it has."""

    regions: Regions
    captions: Captions

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`."""
        return Batch(self.regions.to(device), self.captions.to(device))
