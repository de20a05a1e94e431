"""Batches of stored image features and token ids."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from captioner.data.image_split import Split
from captioner.structures import Batch, Captions, Regions
from captioner.text.vocabulary import PAD, Vocabulary


def pad_token_ids(captions: Iterable[Sequence[int]]) -> torch.Tensor:
    """Return the token ids of the N `captions` as an [N, T] tensor, padded on the right with `PAD`."""
    return pad_sequence([torch.tensor(token_ids) for token_ids in captions], batch_first=True, padding_value=PAD)


class FeatureSource(Protocol):
    """Looks up region features by the digests of image files."""

    def read_regions(self, digests: Sequence[str], /) -> Regions: ...


class EncodedSplit:
    """Builds batches from any images of `split`, with token ids from `vocabulary` and features from `store`.

    `tokens` holds the token ids of all captions in one flat array. Every `image_indices` indexes `split.examples`.
    """

    def __init__(self, split: Split, vocabulary: Vocabulary, store: FeatureSource) -> None:
        self.split, self.vocabulary, self.store = split, vocabulary, store
        encoded_captions = [vocabulary.encode_text(caption) for caption in split.captions]
        self.tokens = np.fromiter(chain.from_iterable(encoded_captions), dtype=np.int64)
        self._token_offsets = np.cumsum([0, *map(len, encoded_captions)])
        self._caption_offsets = np.cumsum([0, *(len(example.captions) for example in split.examples)])

    def __len__(self) -> int:
        return len(self.split)

    def encode_references(self) -> list[list[list[int]]]:
        """Return the token ids of each image's captions. Each out-of-vocabulary word gets an id of its own."""
        unknown_ids: dict[str, int] = {}
        return [
            [self.vocabulary.encode_text(caption, unknown_ids) for caption in example.captions]
            for example in self.split.examples
        ]

    def read_regions(self, image_indices: Sequence[int]) -> Regions:
        """Return the stored regions of the images at `image_indices`."""
        return self.store.read_regions([self.split.digests[index] for index in image_indices])

    def get_captions(self, image_indices: Sequence[int]) -> Captions:
        """Return the N captions of the images at `image_indices`.

        The result's `tokens` are [N, T], and its `owner` [N] indexes `image_indices`.
        """
        rows_by_image = [np.arange(*self._caption_offsets[index : index + 2]) for index in image_indices]
        rows = np.concatenate(rows_by_image)
        starts, ends = self._token_offsets[rows, None], self._token_offsets[rows + 1, None]
        token_indices = starts + np.arange((ends - starts).max())
        tokens = np.where(token_indices < ends, self.tokens.take(token_indices, mode="clip"), PAD)
        owner = np.repeat(np.arange(len(rows_by_image)), [len(image_rows) for image_rows in rows_by_image])
        return Captions(torch.from_numpy(tokens), torch.from_numpy(owner))

    def get_words(self, image_indices: Sequence[int]) -> list[list[str]]:
        """Return the words of the captions that `get_captions` returns for `image_indices`, in the same order."""
        return [
            words
            for index in image_indices
            for words in self.split.words[slice(*self._caption_offsets[index : index + 2])]
        ]

    def read_batch(self, image_indices: Sequence[int]) -> Batch:
        """Return the regions and captions of the images at `image_indices`."""
        return Batch(self.read_regions(image_indices), self.get_captions(image_indices))
