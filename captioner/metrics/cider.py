"""CIDEr-D (Vedantam, Zitnick and Parikh, CVPR 2015), which coco-caption and most papers call CIDEr."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from captioner.metrics.base import Floats, Metric
from captioner.metrics.ngrams import (
    MAX_ORDER,
    Integers,
    NgramCounts,
    Tokens,
    count_pairs,
    expand_groups,
    find_sorted,
    take_or_default,
)
from captioner.metrics.references import Comparison, References

SIGMA = 6


class DocumentFrequencies(NamedTuple):
    """Of `image_count` images, `counts[i]` have the n-gram with the hash `keys[i]` in a caption. `keys` is sorted."""

    keys: Integers
    counts: NDArray[np.int32]
    image_count: int


class CiderD(Metric):
    """10 times the mean, over references and n-gram orders, of exp(-d^2 / 2 sigma^2) min(c, r) . r / (|c| |r|).

    c and r are the TF-IDF vectors of a caption and a reference, and d is the difference of their lengths. The document
    frequencies are `frequencies`, or by default those of all `references`, whichever images are then scored.
    """

    names = ("CIDEr",)
    signature = f"cider-d:sigma={SIGMA},idf=references"

    def __init__(self, references: References, frequencies: DocumentFrequencies | None = None) -> None:
        super().__init__(references)
        self._external_frequencies = frequencies
        image_indices, _ = expand_groups(references.references_per_image)
        # The extra last element stands for every n-gram that no reference has.
        self._document_counts = [
            np.bincount(
                count_pairs(image_indices[ngrams.sentence_indices], ngrams.ngram_ids).ngram_ids,
                minlength=references.table.get_size(order_index) + 1,
            )
            for order_index, ngrams in enumerate(references.ngram_counts)
        ]
        self._idf = [np.log(len(references.images) / np.maximum(counts, 1)) for counts in self._document_counts]
        self._reference_norms = [
            _compute_norms(ngrams, idf[ngrams.ngram_ids], len(image_indices))
            for ngrams, idf in zip(references.ngram_counts, self._compute_idf(()), strict=True)
        ]

    def compute_document_frequencies(self) -> DocumentFrequencies:
        """Return the document frequencies of the references.

        An n-gram that occurs for only one image is omitted, because it has the same weight as an unseen one.
        """
        keys = np.concatenate(self.references.table.compute_hashes())
        counts = np.concatenate([counts[:-1] for counts in self._document_counts])
        indices = np.flatnonzero(counts > 1)[keys[counts > 1].argsort()]
        return DocumentFrequencies(keys[indices], counts[indices].astype(np.int32), len(self.references.images))

    def statistics(self, comparison: Comparison) -> Floats:
        caption_indices, reference_indices = comparison.caption_indices, comparison.reference_indices
        caption_count, pair_count = len(comparison.lengths), len(caption_indices)
        similarities = np.zeros(pair_count)
        idf_tables = self._compute_idf(comparison.captions)
        for overlap, idf_table, reference_norms in zip(
            comparison.overlaps, idf_tables, self._reference_norms, strict=True
        ):
            ngrams, entry_indices = overlap.caption_ngrams, overlap.entry_indices
            idf = idf_table.take(ngrams.ngram_ids, mode="clip")
            clipped_counts = np.minimum(ngrams.counts[entry_indices], overlap.reference_counts)
            products = clipped_counts * overlap.reference_counts * idf[entry_indices] ** 2
            norms = _compute_norms(ngrams, idf, caption_count)[caption_indices] * reference_norms[reference_indices]
            similarities += np.bincount(overlap.pair_indices, products, pair_count) / np.where(norms > 0, norms, 1)
        length_differences = comparison.lengths[caption_indices] - self.references.lengths[reference_indices]
        similarities *= np.exp(-(length_differences**2) / (2 * SIGMA**2))
        reference_counts = self.references.references_per_image[comparison.image_indices]
        means = np.bincount(caption_indices, similarities, caption_count) / reference_counts / MAX_ORDER
        return 10 * means[:, None]

    def _compute_idf(self, captions: Sequence[Tokens]) -> list[Floats]:
        """Return, for each order, the inverse document frequencies by n-gram id, for the references and `captions`."""
        if self._external_frequencies is None:
            return self._idf
        keys, counts, image_count = self._external_frequencies
        return [
            np.log(image_count / take_or_default(counts, find_sorted(keys, hashes), 1))
            for hashes in self.references.table.compute_hashes(captions)
        ]


def _compute_norms(ngrams: NgramCounts, idf: Floats, sentence_count: int) -> Floats:
    """Return the L2 norm of each sentence's TF-IDF vector. `idf` has one value for each entry of `ngrams`."""
    return np.sqrt(np.bincount(ngrams.sentence_indices, (ngrams.counts * idf) ** 2, sentence_count))
