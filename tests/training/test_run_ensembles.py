"""Ensembles of trained runs, through the `evaluate` and `caption` commands."""

import json

import pytest
import torch

from captioner import Captioner
from captioner.cli import main
from captioner.config.composition import compose
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.structures import Regions
from tests.runs import CONVERGING_OVERRIDES, TINY, run_evaluation, run_failing_command, run_training

SAME_DATA = [override for override in CONVERGING_OVERRIDES if override.startswith("data.")]


@pytest.fixture(scope="module")
def other_run(tmp_path_factory):
    return run_training(tmp_path_factory.mktemp("other"), *SAME_DATA, "generator=gru", "trainer.max_epochs=1")


def compute_token_probabilities(run_directory):
    """Return the probability [M] that the run's generator assigns to each token of the test captions."""
    captioner = Captioner.load(run_directory, "cpu")
    split = Split.from_corpus(read_corpus(captioner.checkpoint.settings.data), "test")
    captions = EncodedSplit(split, captioner.checkpoint.vocabulary, None).get_captions(range(len(split)))
    regions = Regions.concatenate(list(captioner.extract_regions([example.path for example in split.examples])))
    with torch.no_grad():
        probabilities = captioner.model.generator(regions, captions).double().softmax(-1)
    return probabilities.gather(1, captions.tokens[captions.mask][:, None])[:, 0]


def compute_perplexity(token_probabilities):
    return (-token_probabilities.log().mean()).exp().item()


def test_an_ensemble_of_one_run_with_itself_scores_as_that_run(run, tmp_path):
    expected = run_evaluation(run, tmp_path / "single")[0]
    actual = run_evaluation(run, tmp_path / "ensemble", "--ensemble", str(run))[0]
    assert actual["CIDEr"] == pytest.approx(expected["CIDEr"])
    assert actual["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-5)


def test_the_perplexity_is_that_of_the_members_mean_probabilities(run, other_run, tmp_path):
    first, second = map(compute_token_probabilities, (run, other_run))
    expected = compute_perplexity((first + second) / 2)
    # The members differ enough that neither one, nor their geometric mean, could pass for the ensemble.
    for alternative in (first, second, (first * second).sqrt()):
        assert abs(compute_perplexity(alternative) / expected - 1) > 0.01
    metrics = run_evaluation(run, tmp_path, "--ensemble", str(other_run))[0]
    assert metrics["perplexity"] == pytest.approx(expected, rel=2e-3)


def test_runs_with_different_regions_are_rejected(run, tmp_path):
    incompatible_run = run_training(tmp_path, *SAME_DATA, "regions.size=1")
    assert "other regions" in run_failing_command("evaluate", run, "--ensemble", incompatible_run)


def test_the_caption_command_lists_an_ensembles_candidates(run, other_run, capsys):
    image = read_corpus(compose("train", TINY).data).examples[0].path
    arguments = ["--ensemble", str(other_run), "decode=sample", "decode.samples=4", "--n-best=3", "--json"]
    capsys.readouterr()
    main(["caption", str(run), str(image), *arguments])
    (result,) = json.loads(capsys.readouterr().out)
    assert [candidate["log_probability"] < 0 for candidate in result["n_best"]] == [True] * 3
    assert result["caption"] == result["n_best"][0]["caption"]
