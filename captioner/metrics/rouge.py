"""ROUGE-L (Lin, 2004)."""

from collections.abc import Sequence

import numpy as np

from captioner.metrics.base import Floats, Metric
from captioner.metrics.ngrams import Tokens
from captioner.metrics.references import Comparison

BETA = 1.2
# coco-caption reads an empty caption as one empty word, so it matches an empty reference fully.
_EMPTY_CAPTION = ("",)


class RougeL(Metric):
    """The F-measure (1 + b^2) P R / (R + b^2 P) of the longest common subsequence (LCS), with b = `BETA`.

    As in coco-caption, precision P and recall R are each the maximum over the references, and may come from different
    references.
    """

    names = ("ROUGE_L",)
    signature = f"rouge-l:beta={BETA}"

    def statistics(self, comparison: Comparison) -> Floats:
        references = (self.references.images[index] for index in comparison.image_indices)
        return np.fromiter(map(_compute_f_measure, comparison.captions, references), np.float64)[:, None]


def _compute_f_measure(caption: Tokens, references: Sequence[Tokens]) -> float:
    caption, references = caption or _EMPTY_CAPTION, [reference or _EMPTY_CAPTION for reference in references]
    lcs_lengths = _compute_lcs_lengths(caption, references)
    precision = max(lcs_lengths) / len(caption)
    recall = max(length / len(reference) for length, reference in zip(lcs_lengths, references, strict=True))
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision) if precision else 0.0


def _compute_lcs_lengths(caption: Tokens, references: Sequence[Tokens]) -> list[int]:
    """Return the length of the longest common subsequence of `caption` with each of `references`.

    The algorithm is bit-parallel. One integer holds a row of the dynamic programming table: bit i is 0 where the row
    increases at the caption's word i.
    """
    position_masks: dict[object, int] = {}
    for index, word in enumerate(caption):
        position_masks[word] = position_masks.get(word, 0) | 1 << index
    full_mask = (1 << len(caption)) - 1
    lengths = []
    for reference in references:
        row = full_mask
        for position_mask in filter(None, map(position_masks.get, reference)):
            matches = row & position_mask
            row = (row + matches) | (row - matches)
        lengths.append((~row & full_mask).bit_count())
    return lengths
