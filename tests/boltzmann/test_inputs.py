import pytest
import torch
from torch.testing import assert_close

from captioner.boltzmann.whitening import Whitening
from captioner.boltzmann.words import BagOfWords
from captioner.errors import UserError
from captioner.inference.tagging import compute_precision
from captioner.structures import Captions
from captioner.text.vocabulary import Vocabulary
from captioner.training.objectives.boltzmann import BoltzmannObjective, _sample_one_caption_per_image
from tests.boltzmann.oracle import MEAN_LENGTH, build_small_machine


def test_bag_of_words_counts_only_content_words():
    vocabulary = Vocabulary(["a", "dog", "'s", "two", "%", "hat"])
    captions = [["a", "dog", "dog", "zebra"], ["two", "%", "'s", "dog"], ["a", "hat", "a", "a"]]
    bags, tokens = BagOfWords(vocabulary), torch.tensor([vocabulary.encode(words) for words in captions])
    assert bags.words == ["dog", "two", "hat"]
    assert bags(tokens).tolist() == [[2, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert bags.count_per_image(Captions(tokens, torch.tensor([0, 0, 1])), 2).tolist() == [[3, 1, 0], [0, 0, 1]]
    with pytest.raises(UserError, match="no content words"):
        BagOfWords(Vocabulary(["a", "the"]))


@pytest.mark.parametrize("kind", ["dbm", "dbn"])
def test_queries_are_scaled_to_mean_length_and_may_be_empty(kind):
    machine, tokens = build_small_machine(kind), torch.tensor([[4, 6, 6, 7], [5, 3, 2, 0]])
    assert_close(machine.encode_queries(tokens), MEAN_LENGTH * torch.tensor([[0.25, 0.5, 0.25], [0, 0, 0]]))
    assert machine.embed_captions(tokens).isfinite().all()


@pytest.mark.parametrize("strength", [0.0, 0.5, 1.0])
def test_whitening_decorrelates_and_rescales_leading_components(strength):
    torch.manual_seed(0)
    features = (torch.randn(500, 4) * torch.tensor([8, 4, 2, 0.1])) @ torch.linalg.qr(torch.randn(4, 4)).Q + 5
    whitening = Whitening(4, 3, strength, spread=1.5)
    whitening.fit_basis(features)
    variances = torch.linalg.svdvals(features - features.mean(0))[:3] ** (2 - 2 * strength)
    expected_covariance = (1.5**2 * variances / variances.mean()).diag()
    assert_close(whitening(features).T.cov(correction=0), expected_covariance, atol=0.01, rtol=0)


@pytest.mark.parametrize("image_count", [1, 3])
def test_whitening_of_rank_deficient_sample_is_bounded(image_count):
    torch.manual_seed(0)
    whitening = Whitening(8, 8, 1.0, spread=1.0)
    whitening.fit_basis(torch.randn(image_count, 8))
    assert whitening(torch.randn(50, 8)).abs().max() < 10


def test_precision_counts_repeated_word_once():
    scores = torch.tensor([[9.0, 8, 7, 6, 5, 4], [1, 2, 3, 4, 5, 6]])
    assert compute_precision(scores, torch.tensor([[3.0, 0, 1, 0, 0, 1], [5, 1, 0, 0, 0, 0]])).tolist() == [0.4, 0.2]


def test_query_is_sampled_from_all_captions_of_its_image():
    torch.manual_seed(0)
    captions = Captions(torch.arange(6)[:, None], torch.tensor([0, 0, 0, 1, 2, 2]))
    samples = torch.cat([_sample_one_caption_per_image(captions, 3) for _ in range(60)], dim=1)
    assert [set(row) for row in samples.tolist()] == [{0, 1, 2}, {3}, {4, 5}]


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden", 0), ("activity", 1.0), ("whitening", 2), ("spread", 0), ("restart", 2), ("chains", 0), ("joint", 1.5)],
)
def test_invalid_option_error_names_key_and_value(name, value):
    with pytest.raises(UserError, match=rf"boltzmann\.{name} must .* {value}\.$"):
        build_small_machine(**{name: value})


@pytest.mark.parametrize("pretraining", [3, [1, 2], [1, -1, 1], "abc"])
def test_pretraining_requires_three_epoch_counts(pretraining):
    with pytest.raises(UserError, match="three levels"):
        BoltzmannObjective(pretraining, 1, 0)
