"""BLEU (Papineni et al., ACL 2002)."""

import numpy as np

from captioner.metrics.base import Floats, Metric
from captioner.metrics.ngrams import MAX_ORDER
from captioner.metrics.references import Comparison

_ORDERS = np.arange(1, MAX_ORDER + 1)


class Bleu(Metric):
    """BLEU-n is the geometric mean of the clipped 1- to n-gram precisions, times the brevity penalty.

    The penalty is exp(1 - r / c) if the captions' length c is below r, the length of the references that are closest
    to them in length. The `_no_bp` scores omit it.

    A row of statistics holds c, r, the number of matched n-grams of each order, and the total number of each order.
    """

    names = tuple(f"Bleu_{order}{variant}" for variant in ("", "_no_bp") for order in _ORDERS)
    signature = "bleu:closest"

    def statistics(self, comparison: Comparison) -> Floats:
        lengths = comparison.lengths
        matched_counts = []
        for overlap in comparison.overlaps:
            max_counts = np.maximum.reduceat(overlap.reference_counts, overlap.row_starts)
            clipped_counts = np.minimum(overlap.caption_ngrams.counts, max_counts)
            matched_counts.append(np.bincount(overlap.caption_ngrams.sentence_indices, clipped_counts, len(lengths)))
        total_counts = np.maximum(lengths[:, None] - _ORDERS + 1, 0)
        columns = [lengths, self._find_closest_lengths(comparison), *matched_counts, total_counts]
        return np.column_stack(columns).astype(np.float64)

    def per_image(self, statistics: Floats) -> dict[str, Floats]:
        lengths, reference_lengths, matched_counts, total_counts = np.split(statistics, [1, 2, 2 + MAX_ORDER], axis=1)
        precision = np.cumprod(_compute_ratio(matched_counts, total_counts), axis=1) ** (1 / _ORDERS)
        brevity_penalty = np.exp(np.minimum(1 - 1 / _compute_ratio(lengths, reference_lengths), 0))
        return super().per_image(np.hstack([precision * brevity_penalty, precision]))

    def corpus(self, statistics: Floats) -> dict[str, float]:
        return super().corpus(statistics.sum(axis=0, keepdims=True))

    def _find_closest_lengths(self, comparison: Comparison) -> Floats:
        """Return, for each caption, the length of the reference closest to it in length. The shorter wins a tie."""
        lengths = self.references.lengths[comparison.reference_indices]
        distances = np.abs(lengths - comparison.lengths[comparison.caption_indices])
        sorted_pairs = np.lexsort((lengths, distances, comparison.caption_indices))
        return lengths[sorted_pairs[comparison.pair_starts]].astype(np.float64)


def _compute_ratio(numerator: Floats, denominator: Floats) -> Floats:
    """Divide with coco-caption's epsilons, which determine the score of a caption that has no n-gram of some order."""
    return (numerator + 1e-15) / (denominator + 1e-9)
