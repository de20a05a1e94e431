import math
import random

import numpy as np
import pytest

from captioner.metrics.bleu import Bleu
from captioner.metrics.cider import CiderD
from captioner.metrics.references import References
from captioner.metrics.rouge import RougeL
from tests.metrics.oracle import compute_coco_scores

METRIC_CLASSES = [Bleu, RougeL, CiderD]


def make_random_corpus(seed, image_count):
    """Return references and captions with repeated n-grams, tied lengths, empty captions and unseen words."""
    rng = random.Random(seed)

    def sample_sentence(words):
        return rng.choices(words, k=rng.choice([0, 1, 2, 3, 4, 5, 7, 9, 70]))

    words = ["a", "b", "c", "d", "2\u00a01/2"]
    references = [[sample_sentence(words) for _ in range(rng.randint(1, 5))] for _ in range(image_count)]
    references[0].append(["a"])
    return references, [sample_sentence([*words, "x", "y"]) for _ in range(image_count)]


def compute_scores(references, captions):
    prepared = References(references)
    comparison = prepared.compare(captions)
    corpus, per_image = {}, {}
    for metric in (metric_class(prepared) for metric_class in METRIC_CLASSES):
        statistics = metric.statistics(comparison)
        corpus |= metric.corpus(statistics)
        per_image |= metric.per_image(statistics)
    return corpus, per_image


def assert_equal_to_oracle(references, captions):
    corpus, per_image = compute_scores(references, captions)
    joined = [[" ".join(tokens) for tokens in image] for image in references]
    expected_corpus, expected_per_image = compute_coco_scores(joined, [" ".join(tokens) for tokens in captions])
    for name, expected in expected_corpus.items():
        assert corpus[name] == pytest.approx(expected, abs=1e-12), name
        np.testing.assert_allclose(per_image[name], expected_per_image[name], rtol=0, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("image_count", [1, 2, 5, 30])
def test_random_sets_equal_the_oracle(image_count):
    for seed in range(10):
        assert_equal_to_oracle(*make_random_corpus(seed, image_count))


@pytest.mark.parametrize("caption", [[], ["a"], ["unseen"] * 5])
def test_a_constant_degenerate_caption_equals_the_oracle(caption):
    assert_equal_to_oracle(make_random_corpus(0, 6)[0], [caption] * 6)


def test_references_that_are_all_empty_score_zero():
    corpus, _ = compute_scores([[[]], [[]]], [["a"], ["b"]])
    assert corpus == pytest.approx(dict.fromkeys(corpus, 0), abs=1e-6)


def test_no_bp_omits_only_the_brevity_penalty():
    corpus, _ = compute_scores([[list("abcdefghij")]], [list("abcdx")])
    for n, precisions in enumerate(np.cumprod([4 / 5, 3 / 4, 2 / 3, 1 / 2]), 1):
        assert corpus[f"Bleu_{n}_no_bp"] == pytest.approx(precisions ** (1 / n))
        assert corpus[f"Bleu_{n}"] == pytest.approx(precisions ** (1 / n) * math.exp(1 - 10 / 5))


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_a_row_does_not_depend_on_the_other_captions(metric_class):
    references, captions = make_random_corpus(3, 12)
    prepared = References(references)
    metric = metric_class(prepared)
    all_rows = metric.statistics(prepared.compare(captions))
    images = [7, 2, 7, 11]
    subset_rows = metric.statistics(prepared.compare([captions[image] for image in images], images))
    np.testing.assert_allclose(subset_rows, all_rows[images])


def test_invalid_arguments_raise_value_error():
    with pytest.raises(ValueError, match="at least one reference"):
        References([[["a"]], []])
    with pytest.raises(ValueError, match="2 captions for 1 images"):
        References([[["a"]]]).compare([["a"], ["b"]])
