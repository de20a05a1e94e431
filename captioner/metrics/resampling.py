"""Bootstrap intervals and significance tests. Images are resampled as rows of statistics, never as text."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from captioner.errors import UserError
from captioner.metrics.base import Floats, Metric
from captioner.metrics.ngrams import Integers

Statistics = Mapping[Metric, Floats]  # for each metric, one row per image
Interval = tuple[float, float]

RESAMPLES = 1000
_PERCENTILES = (2.5, 97.5)
# Mathematically equal differences may differ after rounding, and a tie must count as "at least as large".
_TIE_TOLERANCE = 1e-12


class Difference(NamedTuple):
    """One score of the systems `a` and `b` on the same images. `interval` is that of `difference`, which is b - a."""

    a: float
    b: float
    difference: float
    interval: Interval
    p_value: float


def compute_corpus_scores(statistics: Statistics) -> dict[str, float]:
    """Return the corpus scores of every metric in `statistics`, by name."""
    return {name: score for metric, rows in statistics.items() for name, score in metric.corpus(rows).items()}


def compute_bootstrap_intervals(statistics: Statistics, resamples: int, seed: int) -> dict[str, Interval]:
    """Return the 95% percentile interval of each score, from `resamples` bootstrap samples of the images."""
    scores = [_score_sample(statistics, indices) for indices in _draw_samples(statistics, resamples, seed)]
    return dict(zip(compute_corpus_scores(statistics), _compute_percentile_intervals(scores), strict=True))


def run_paired_test(a: Statistics, b: Statistics, resamples: int, seed: int) -> dict[str, Difference]:
    """Return the difference b - a in each score, with its interval and p-value.

    The bootstrap draws the same images for both systems. The p-value is two-sided, by approximate randomization.
    """
    intervals = _compute_percentile_intervals(
        [_score_sample(b, indices) - _score_sample(a, indices) for indices in _draw_samples(a, resamples, seed)]
    )
    p_values = _compute_p_values(a, b, resamples, seed)
    scores_a, scores_b = compute_corpus_scores(a), compute_corpus_scores(b)
    return {
        name: Difference(scores_a[name], scores_b[name], scores_b[name] - scores_a[name], interval, float(p_value))
        for name, interval, p_value in zip(scores_a, intervals, p_values, strict=True)
    }


def _compute_p_values(a: Statistics, b: Statistics, trial_count: int, seed: int) -> Floats:
    """Return, for each score, the fraction of trials whose absolute difference is at least the observed one.

    A trial swaps each image's two captions with probability 0.5.
    """
    image_count, rng = _count_images(a), np.random.default_rng(seed)
    concatenated = {metric: np.concatenate([rows, b[metric]]) for metric, rows in a.items()}
    indices = np.arange(image_count)

    def compute_distance(is_swapped: Integers) -> Floats:
        scores_a = _score_sample(concatenated, indices + image_count * is_swapped)
        scores_b = _score_sample(concatenated, indices + image_count * (1 - is_swapped))
        return np.abs(scores_a - scores_b)

    threshold = compute_distance(np.zeros_like(indices)) - _TIE_TOLERANCE
    is_extreme = [compute_distance(rng.integers(2, size=image_count)) >= threshold for _ in range(trial_count)]
    # The observed assignment is one of the possible ones, so the p-value is never 0.
    return (np.sum(is_extreme, axis=0) + 1) / (trial_count + 1)


def _draw_samples(statistics: Statistics, resamples: int, seed: int) -> Iterator[Integers]:
    """Return an iterator over `resamples` arrays of image indices, drawn with replacement."""
    if resamples < 1:
        raise UserError(f"resamples must be 1 or more; got {resamples}. The default is {RESAMPLES}.")
    if seed < 0:
        raise UserError(f"seed must be 0 or more; got {seed}.")
    image_count, rng = _count_images(statistics), np.random.default_rng(seed)
    return (rng.integers(image_count, size=image_count) for _ in range(resamples))


def _count_images(statistics: Statistics) -> int:
    return len(next(iter(statistics.values())))


def _score_sample(statistics: Statistics, image_indices: Integers) -> Floats:
    sample = {metric: rows.take(image_indices, axis=0) for metric, rows in statistics.items()}
    return np.fromiter(compute_corpus_scores(sample).values(), np.float64)


def _compute_percentile_intervals(samples: list[Floats]) -> list[Interval]:
    return [(float(low), float(high)) for low, high in np.percentile(samples, _PERCENTILES, axis=0).T]
