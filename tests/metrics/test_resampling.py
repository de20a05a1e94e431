from itertools import product

import numpy as np
import pytest

from captioner.errors import UserError
from captioner.metrics.resampling import compute_bootstrap_intervals, run_paired_test
from captioner.metrics.scorer import CaptionScorer
from captioner.metrics.table import format_table


class MeanMetric:
    def corpus(self, rows):
        return {"mean": float(rows.mean())}


MEAN = MeanMetric()


def compute_normal_interval(values):
    return values.mean() + 1.96 * values.std() / np.sqrt(len(values)) * np.array([-1, 1])


def test_the_interval_of_a_mean_matches_the_normal_approximation():
    values = np.random.default_rng(0).normal(size=(400, 1))
    assert compute_bootstrap_intervals({MEAN: values}, 4000, 0)["mean"] == pytest.approx(
        compute_normal_interval(values), abs=0.006
    )


def test_pairing_cancels_the_variance_between_images():
    baseline, gain = np.random.default_rng(0).normal(size=(2, 400, 1))
    result = run_paired_test({MEAN: 100 * baseline}, {MEAN: 100 * baseline + gain + 1}, 2000, 0)["mean"]
    assert result.interval == pytest.approx(compute_normal_interval(gain + 1), abs=0.008)
    assert result.p_value == 1 / 2001


def test_p_values_equal_enumeration_of_every_swap():
    references = ["a dog runs on grass", "a cat sleeps on a bed", "two men play ball games", "a red car is parked"]
    a = ["a dog runs", "a cat sleeps on a bed", "men play", "a car"]
    b = ["a dog runs on grass", "a cat sleeps on it", "two men play ball", "a red car is parked"]
    scorer = CaptionScorer({image: [text] for image, text in enumerate(references)})
    distances = []
    for swaps in product((0, 1), repeat=4):
        first, second = (scorer.score({i: (a, b)[swap ^ side][i] for i, swap in enumerate(swaps)}) for side in (0, 1))
        distances.append([abs(first[name] - second[name]) for name in first])
    expected = (np.array(distances) >= distances[0]).mean(axis=0)
    results = scorer.compare(dict(enumerate(a)), dict(enumerate(b)), resamples=1000)
    assert [result.p_value for result in results.values()] == pytest.approx(expected, abs=0.045)


def test_bleu_is_pooled_and_cider_keeps_its_frequencies():
    # Each image is drawn twice in a quarter of the resamples, so the bounds are the two images' own scores.
    scorer = CaptionScorer({1: ["a b c d"], 2: ["e f g h"]})
    intervals = scorer.intervals({1: "a b c d", 2: "x y"}, resamples=200)
    assert intervals["CIDEr"] == pytest.approx((0, 10))
    # One draw of each pools 4 matches in 6 words, where the mean of the images' scores would be 0.5.
    draws = {round(scorer.intervals({1: "a b c d", 2: "x y"}, 1, seed)["Bleu_1_no_bp"][0], 6) for seed in range(20)}
    assert draws == {0, round(4 / 6, 6), 1}


def test_the_seed_determines_the_samples():
    rows = {MEAN: np.arange(50.0)[:, None]}
    assert (
        compute_bootstrap_intervals(rows, 20, 1)
        == compute_bootstrap_intervals(rows, 20, 1)
        != compute_bootstrap_intervals(rows, 20, 2)
    )


@pytest.mark.parametrize(("resamples", "seed", "message"), [(0, 0, "resamples"), (10, -1, "seed")])
def test_invalid_settings_are_rejected(resamples, seed, message):
    with pytest.raises(UserError, match=message):
        compute_bootstrap_intervals({MEAN: np.ones((2, 1))}, resamples, seed)


def test_the_table_shows_only_the_available_intervals():
    assert format_table({"CIDEr": 0.8, "images": 10}, {"CIDEr": (0.75, 0.85)}).splitlines() == [
        "metric   value      95% interval",
        "CIDEr   0.8000  [0.7500, 0.8500]",
        "images      10",
    ]
