"""A batch's captions as one prefix tree per image, so that a prefix that several captions share is computed once."""

import numpy as np
import torch
from torch import Tensor

from captioner.generators.base import previous_tokens
from captioner.packing import PaddedPacking
from captioner.structures import Captions, PaddedCaptions


class Prefixes:
    """The P distinct pairs of an image and a sequence of input tokens in `captions`, shortest first.

    On Flickr8k there are about 15% fewer prefixes than tokens. Captions share a prefix's dropout too, which leaves the
    expected loss unchanged. Construction costs one transfer from the device. `PaddedCaptions` share no prefix, and
    cost no transfer.
    """

    sizes: list[int]  # the number of prefixes of each length
    caption: Tensor  # [P] the index of a caption that has the prefix
    position: Tensor  # [P] the position of its last token
    token: Tensor  # [P] its last token
    image: Tensor  # [P] the index of its image
    parent: Tensor  # [P] an index among the prefixes that are one token shorter, or at position 0 the image's index
    table: Tensor  # [N, T] the index of the prefix that predicts each real token
    token_prefixes: Tensor  # [M] the same, in the order of `tokens[mask]`

    def __init__(self, captions: Captions) -> None:
        if isinstance(captions, PaddedCaptions):
            self._list_all(captions)
        else:
            self._list_distinct(captions)

    def _list_all(self, captions: PaddedCaptions) -> None:
        packing = PaddedPacking(captions.mask)
        self.sizes, self.caption, self.position = packing.sizes, packing.caption, packing.step
        self.token, self.image = packing.pack(previous_tokens(captions.tokens)), captions.owner[self.caption]
        self.parent = torch.where(self.position > 0, self.caption, self.image)
        self.table = torch.arange(len(self.token), device=self.token.device).view(len(self.sizes), -1).T
        self.token_prefixes = self.table.flatten()

    def _list_distinct(self, captions: Captions) -> None:
        inputs = previous_tokens(captions.tokens).masked_fill(~captions.mask, -1)
        rows = torch.cat([captions.owner[:, None], inputs], dim=1).cpu().numpy()
        order = np.lexsort(rows.T[::-1])  # makes the captions that share a prefix adjacent
        differs = np.diff(rows[order], axis=0, prepend=-2).astype(bool)
        is_new = (np.logical_or.accumulate(differs, axis=1) & (rows[order] >= 0))[:, 1:].T  # [T, N]
        table = (is_new.cumsum().reshape(is_new.shape) - 1).T[order.argsort()]
        position, sorted_index = is_new.nonzero()
        caption, sizes = order[sorted_index], is_new.sum(1)
        parent = table[caption, position - 1] - (sizes.cumsum() - sizes)[position - 1]
        token, image = rows[caption, position + 1], rows[caption, 0]
        columns = np.stack([caption, position, token, image, np.where(position, parent, image)])

        self.sizes = sizes[sizes > 0].tolist()
        self.caption, self.position, self.token, self.image, self.parent = torch.from_numpy(columns).to(inputs)
        self.table = torch.from_numpy(table).to(inputs)
        self.token_prefixes = torch.from_numpy(table[rows[:, 1:] >= 0]).to(inputs)
