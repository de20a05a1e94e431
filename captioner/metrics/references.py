"""Preprocesses reference captions once, and matches the n-grams of candidate captions against them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from captioner.metrics.ngrams import Integers, NgramCounts, NgramTable, Tokens, compute_group_starts, expand_groups


class NgramOverlap(NamedTuple):
    """The captions' n-grams of one order, looked up in the references.

    A row combines one entry of `caption_ngrams` with one reference of that entry's caption.
    """

    caption_ngrams: NgramCounts
    row_starts: Integers  # [entries], the index of the entry's first row
    entry_indices: Integers  # [rows]
    pair_indices: Integers  # [rows]
    reference_counts: Integers  # [rows], the n-gram's count in the row's reference


class Comparison(NamedTuple):
    """N captions matched against their references. A pair is one caption and one reference of its image."""

    captions: Sequence[Tokens]
    image_indices: Integers  # [N]
    lengths: Integers  # [N], in words
    pair_starts: Integers  # [N], the index of the caption's first pair
    caption_indices: Integers  # [pairs]
    reference_indices: Integers  # [pairs]
    overlaps: list[NgramOverlap]  # one for each n-gram order


class References:
    """The tokenized references of a set of images. `images[i]` lists the references of the image with index i."""

    def __init__(self, images: Sequence[Sequence[Tokens]]) -> None:
        self.references_per_image = np.fromiter(map(len, images), np.int64)
        if not len(images) or not self.references_per_image.all():
            raise ValueError(
                "Scoring needs at least one image, and at least one reference for each; "
                f"got {len(images)} images, {(self.references_per_image == 0).sum()} of them without a reference."
            )
        self.images = images
        self.table = NgramTable([reference for references in images for reference in references])
        self.lengths, self.ngram_counts = self.table.reference_counts
        self._reference_starts = compute_group_starts(self.references_per_image)

    def compare(self, captions: Sequence[Tokens], images: Sequence[int] | None = None) -> Comparison:
        """Return the comparison of each of `captions` with the references of its image.

        `captions[i]` describes the image with index `images[i]`, or index i by default. An image may have any number
        of captions, including none.
        """
        image_indices = np.arange(len(self.images)) if images is None else np.asarray(images, np.int64)
        if len(captions) != len(image_indices):
            raise ValueError(f"Got {len(captions)} captions for {len(image_indices)} images.")
        pair_counts = self.references_per_image[image_indices]
        pair_starts = compute_group_starts(pair_counts)
        caption_indices, offsets = expand_groups(pair_counts)
        reference_indices = self._reference_starts[image_indices[caption_indices]] + offsets

        lengths, ngram_counts = self.table.count_ngrams(captions)
        overlaps = []
        for caption_ngrams, reference_ngrams in zip(ngram_counts, self.ngram_counts, strict=True):
            row_counts = pair_counts[caption_ngrams.sentence_indices]
            entry_indices, offsets = expand_groups(row_counts)
            pair_indices = pair_starts[caption_ngrams.sentence_indices[entry_indices]] + offsets
            counts = reference_ngrams.get_counts(
                reference_indices[pair_indices], caption_ngrams.ngram_ids[entry_indices]
            )
            row_starts = compute_group_starts(row_counts)
            overlaps.append(NgramOverlap(caption_ngrams, row_starts, entry_indices, pair_indices, counts))
        return Comparison(captions, image_indices, lengths, pair_starts, caption_indices, reference_indices, overlaps)
