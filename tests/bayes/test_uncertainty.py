import json
import math
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence

from captioner import UserError
from captioner.generators.base import Generator
from captioner.generators.ensemble import Ensemble
from captioner.inference.uncertainty import (
    compute_calibration_error,
    compute_caption_uncertainty,
    compute_confidence_bins,
)
from captioner.structures import Batch, Captions
from captioner.text.vocabulary import END, START, Vocabulary
from tests.runs import build_tiny_model, make_random_batch

VOCABULARY = Vocabulary([f"w{index}" for index in range(8)])


class ConstantGenerator(Generator):
    """Predicts the distribution `probabilities[i]` for every token of image i."""

    def __init__(self, *probabilities):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(probabilities).log())

    def forward(self, regions, captions):
        return self.logits[captions.owner[captions.mask.nonzero()[:, 0]]]


class CharacterVocabulary(Vocabulary):
    def encode(self, words, unknown_ids=None):
        return super().encode("".join(words))


def test_disagreement_is_model_uncertainty_and_member_entropy_is_data_uncertainty():
    ensemble = Ensemble(
        [ConstantGenerator([1, 0], [0.5, 0.5], [1, 0]), ConstantGenerator([0, 1], [0.5, 0.5], [0.0, 1])]
    )
    regions = make_random_batch(3).regions
    disagreeing, agreeing, empty = compute_caption_uncertainty(ensemble, VOCABULARY, regions, ["W1, unseen.", "w2", ""])
    assert (disagreeing["data"], disagreeing["model"]) == pytest.approx((0, math.log(2)), abs=1e-6)
    assert (agreeing["data"], agreeing["model"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert [word["word"] for word in disagreeing["words"]] == ["w1", "unseen"]
    assert json.loads(json.dumps(empty)) == {"data": 0, "model": 0, "words": []}
    with pytest.raises(UserError, match="one for each"):
        compute_caption_uncertainty(ensemble, VOCABULARY, regions, ["w1"])


def test_word_uncertainty_sums_over_its_tokens():
    generator, regions = ConstantGenerator([0.5, 0.5]), make_random_batch(1).regions
    (result,) = compute_caption_uncertainty(generator, CharacterVocabulary("abc"), regions, ["cab a"])
    assert [word["data"] / math.log(2) for word in result["words"]] == pytest.approx([3, 1])
    assert result["model"] == 0


@torch.no_grad()
def test_model_uncertainty_is_mean_kl_divergence_of_members_from_mixture(monkeypatch):
    monkeypatch.setattr("captioner.inference.uncertainty._CAPTION_BATCH_SIZE", 2)
    kinds = ["gru", "lstm", "gru"]
    members = [build_tiny_model(f"generator={kind}", seed=seed).generator for seed, kind in enumerate(kinds)]
    weights, regions = torch.tensor([0.25, 0.25, 0.5]), make_random_batch(3).regions
    captions = ["w1 w2", "w3 w0 w7 w7", "w5"]
    results = compute_caption_uncertainty(Ensemble([Ensemble(members[:2]), members[2]]), VOCABULARY, regions, captions)
    for index, (caption, result) in enumerate(zip(captions, results, strict=True)):
        states = [member.start(regions.select([index])) for member in members]
        for token, word in zip([START, *VOCABULARY.encode(caption.split())[:-2]], result["words"], strict=True):
            steps = [member.step(torch.tensor([[token]]), state) for member, state in zip(members, states, strict=True)]
            distributions = Categorical(logits=torch.cat([logits[0] for logits, _ in steps]))
            states = [state for _, state in steps]
            divergence = kl_divergence(distributions, Categorical(weights @ distributions.probs))
            assert word["data"] == pytest.approx(float(weights @ distributions.entropy()), abs=1e-5)
            assert word["model"] == pytest.approx(float(weights @ divergence), abs=1e-5)
        assert 0 < result["model"] == pytest.approx(fmean(word["model"] for word in result["words"]))


def test_calibration_error_pools_batches_within_each_confidence_bin():
    generator, regions = ConstantGenerator([0, 0.1, 0.9], [0, 0.45, 0.55]), make_random_batch(2).regions

    def make_bins(image_index, correct_count, incorrect_count):
        tokens = torch.tensor([[END] * correct_count + [START] * incorrect_count])
        return compute_confidence_bins(generator, Batch(regions, Captions(tokens, torch.tensor([image_index]))))

    assert compute_calibration_error([make_bins(0, 9, 0), make_bins(0, 0, 1)]) == pytest.approx(0, abs=1e-6)
    expected = (10 * 0.4 + 30 * 0.45) / 40
    assert compute_calibration_error([make_bins(0, 5, 5), make_bins(1, 30, 0)]) == pytest.approx(expected)
