"""The layout of a batch's prefixes in one row per image, for attention."""

import torch
from torch import Tensor

from captioner.generators.prefixes import Prefixes
from captioner.structures import Captions, PaddedCaptions


class ImageRows(Prefixes):
    """The prefixes of `captions` in `image_count` rows of length L.

    Attention over such rows reads an image's memory once, however many captions it has, and has little padding.
    `PaddedCaptions` have a row for each caption instead, and `row_images` [N] then holds each row's image index.
    """

    attention_mask: Tensor  # broadcasts to [B, 1, L, L]: true where a prefix attends to another

    def __init__(self, captions: Captions, image_count: int) -> None:
        super().__init__(captions)
        self.row_images = captions.owner if isinstance(captions, PaddedCaptions) else None
        if self.row_images is None:
            self._group_by_image(image_count)
        else:
            self._group_by_caption(captions.tokens)

    def _group_by_caption(self, tokens: Tensor) -> None:
        caption_count, length = tokens.shape
        self.shape, self._flat_indices = (caption_count, length), self.caption * length + self.position
        self.attention_mask = tokens.new_ones(1, 1, length, length, dtype=torch.bool).tril()

    def _group_by_image(self, image_count: int) -> None:
        counts = self.image.bincount(minlength=image_count)
        column = self.image.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[self.image]
        self.shape = (image_count, int(counts.max()))
        self._flat_indices = self.image * self.shape[1] + column
        prefix_index = self.scatter_to_rows(torch.arange(len(column), device=column.device) + 1) - 1  # -1 in padding
        caption, position = self.scatter_to_rows(self.caption), self.scatter_to_rows(self.position)
        is_on_path = self.table[caption[:, :, None], position[:, None]] == prefix_index[:, None]
        # A prefix attends to its ancestors. Padding attends to itself, so that no softmax is empty.
        diagonal = torch.eye(self.shape[1], dtype=torch.bool, device=column.device)
        self.attention_mask = ((is_on_path & (position[:, :, None] >= position[:, None])) | diagonal)[:, None]

    def scatter_to_rows(self, prefixes: Tensor) -> Tensor:
        """Return `prefixes` [P, ...] as rows [B, L, ...], padded with zeros."""
        rows = prefixes.new_zeros(self.shape[0] * self.shape[1], *prefixes.shape[1:])
        return rows.index_copy_(0, self._flat_indices, prefixes).unflatten(0, self.shape)

    def gather_from_rows(self, rows: Tensor) -> Tensor:
        """Return the entries [P, ...] of `rows` [B, L, ...] that are not padding."""
        return rows.flatten(0, 1).index_select(0, self._flat_indices)
