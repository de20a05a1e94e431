"""Runs, exports and feature stores that commit 8973b96 wrote must load, score and resume as they did then."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from captioner import Captioner
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.config.schema import TrainConfig
from captioner.registry import flatten_config
from captioner.training.run.progress import get_monitored_metric
from captioner.vision.extractor import Extractor
from tests.config.defaults import change_defaults

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
EXPORTS = ["lstm", "psgld"]


def assert_released_evaluation(model_path, name, output_directory):
    """Evaluate `model_path`, and compare its captions and scores with those of the released run `name`."""
    main(["evaluate", str(model_path), f"out={output_directory}", "trainer.accelerator=cpu"])
    predictions = json.loads((output_directory / "predictions.json").read_text())
    assert {row["image_id"]: row["caption"] for row in predictions} == EXPECTED[name]["captions"]
    scores = json.loads((output_directory / "metrics.json").read_text())
    expected = EXPECTED[name]["scores"]
    if Path(model_path).parent.name == "exports":  # an export has no training text
        expected = {key: value for key, value in expected.items() if key in scores or key in ("CIDEr", "perplexity")}
    assert {key: scores.get(key) for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def assert_released_weights(run_directory, expected_directory):
    """Compare the steps, weights and snapshots of two runs, with a tolerance for another CPU's rounding."""
    for name in ("last.ckpt", "best.ckpt"):
        actual, expected = Checkpoint.load(run_directory / name), Checkpoint.load(expected_directory / name)
        if name == "best.ckpt" and actual.global_step != expected.global_step:
            # The released code kept the first of two tied validations, and the last step now wins such a tie.
            released_last = Checkpoint.load(expected_directory / "last.ckpt")
            progress = released_last.training["progress"]
            last_score = progress["history"][-1]["values"][f"val/{get_monitored_metric(released_last.settings)}"]
            assert last_score == pytest.approx(progress["best_score"], abs=1e-6)
            expected = replace(released_last, state_dict=released_last.training["average"] or released_last.state_dict)
        assert actual.global_step == expected.global_step
        torch.testing.assert_close(actual.state_dict, expected.state_dict, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(actual.snapshots or (), expected.snapshots or (), rtol=1e-3, atol=1e-4)


def list_runs(directory):
    return sorted(path.parent for path in directory.rglob("last.ckpt"))


@pytest.mark.parametrize("name", EXPECTED)
def test_finished_run_gives_released_captions_and_scores(artifacts, name):
    assert_released_evaluation(EXPECTED[name]["directory"], name, artifacts / "evaluation")


@pytest.mark.parametrize("name", EXPECTED)
def test_unfinished_run_resumes_to_released_weights(artifacts, monkeypatch, name):
    monkeypatch.chdir(artifacts / "unfinished")
    run_directory, existing_runs = Path(EXPECTED[name]["directory"]), list_runs(artifacts)
    assert Checkpoint.load(run_directory / "last.ckpt").global_step == 7
    main(["train", *EXPECTED[name]["overrides"]])
    assert list_runs(artifacts) == existing_runs
    assert_released_weights(run_directory, artifacts / "finished" / run_directory)


def test_finished_runs_are_found_and_not_trained_again(artifacts):
    checkpoints = {path: path.read_bytes() for path in artifacts.rglob("*.ckpt")}
    for run in EXPECTED.values():
        main(["train", *run["overrides"]])
    assert {path: path.read_bytes() for path in artifacts.rglob("*.ckpt")} == checkpoints


@pytest.mark.parametrize("name", ["default", "lstm", "describer", "self_critical"])
def test_unfinished_run_resumes_after_defaults_change(artifacts, monkeypatch, name):
    change_defaults(artifacts / "configs", monkeypatch)
    test_unfinished_run_resumes_to_released_weights(artifacts, monkeypatch, name)


def test_run_is_extended_and_other_settings_are_another_run(artifacts):
    run, existing_runs = EXPECTED["default"], list_runs(artifacts)
    for _ in range(2):  # the second time, the run has a record of its commands
        main(["train", *run["overrides"], "trainer.max_epochs=5", "seed=0"])
        assert list_runs(artifacts) == existing_runs
    assert Checkpoint.load(Path(run["directory"], "last.ckpt")).global_step == 15
    main(["train", *run["overrides"], "decode.max_length=19"])
    assert len(list_runs(artifacts)) == len(existing_runs) + 1


def test_every_released_config_is_valid(artifacts):
    for path in [*artifacts.glob("finished/**/best.ckpt"), *artifacts.glob("exports/*")]:
        saved = Checkpoint.load(path).config
        assert (
            dict(flatten_config(saved)).items() <= dict(flatten_config(TrainConfig.from_saved(saved).to_dict())).items()
        )


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_released_captions_and_scores(artifacts, name):
    assert_released_evaluation(artifacts / "exports" / name, name, artifacts / "evaluation")


@pytest.mark.parametrize("name", ["default", "kmeans"])
def test_live_features_give_released_captions(artifacts, monkeypatch, name):
    expected = EXPECTED[name]["captions"]
    paths = [next(artifacts.glob(f"cache/scenes/*/{image_id}.png")) for image_id in expected]
    monkeypatch.setenv("CAPTIONER_CACHE", str(artifacts / "empty"))
    assert Captioner.load(EXPECTED[name]["directory"], "cpu").caption(paths) == list(expected.values())


@pytest.mark.parametrize("name", ["default", "kmeans", "dbm"])
def test_feature_store_is_read_without_extraction(artifacts, monkeypatch, name):
    monkeypatch.setattr(
        Extractor, "extract_batches", lambda *arguments, **options: pytest.fail("features were extracted")
    )
    assert_released_evaluation(EXPECTED[name]["directory"], name, artifacts / "evaluation")


def test_released_evaluation_directory_is_reported_and_replaced(artifacts):
    run_directory = Path(EXPECTED["default"]["directory"])
    main(["report", str(run_directory), "--out", "report.html"])
    assert all(caption in Path("report.html").read_text() for caption in EXPECTED["default"]["captions"].values())
    assert_released_evaluation(run_directory, "default", run_directory / "evaluation/test")
