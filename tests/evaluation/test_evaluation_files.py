"""Evaluation directories keep users' files, stay consistent, and are not reused once out of date."""

import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.errors import UserError
from captioner.evaluation.api import evaluate_run
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.result_files.manifest import MANIFEST
from captioner.evaluation.results import RunResults
from captioner.storage.json_files import read_json
from tests.runs import load_checkpoint_dict, run_failing_command, run_training

COLORS = ["red", "green", "blue", "yellow", "black", "white", "orange", "purple"]
SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2


def write_table(path, noun="square"):
    rows = [f"{color}.png,a {color} {noun},{split}" for color, split in zip(COLORS, SPLITS, strict=True)]
    path.write_text("\n".join(["image,caption,split", *rows]))
    return path


def write_image(path):
    Image.effect_noise((8, 8), 100).resize((64, 64)).convert("RGB").save(path)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_metrics(run, split="test"):
    return RunResults(run, Checkpoint.load(run)).get_metrics(split)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    for color in COLORS:
        write_image(root / f"{color}.png")
    data = ["data=table", f"data.file={write_table(root / 'captions.csv')}", f"data.root={root}"]
    return run_training(tmp_path_factory.mktemp("run"), *data, "vocabulary.min_count=1", "trainer.max_steps=2"), root


@pytest.fixture
def run(trained_run, tmp_path, monkeypatch):
    """Return a copy of the run whose data is a copy in `tmp_path / "data"`."""
    source_run, source_root = trained_run
    monkeypatch.chdir(tmp_path)
    root = shutil.copytree(source_root, tmp_path / "data")
    content = load_checkpoint_dict(source_run / "best.ckpt")
    content["config"]["data"] |= {"file": str(root / "captions.csv"), "root": str(root)}
    (tmp_path / "run").mkdir()
    torch.save(content, tmp_path / "run/best.ckpt")
    return tmp_path / "run"


def test_evaluate_run_returns_strict_metrics_and_prints_nothing(run, capsys):
    with mock.patch.object(Evaluator, "_compute_perplexity", return_value=math.inf):
        metrics = evaluate_run(str(run))
    assert capsys.readouterr().out == ""
    assert metrics["perplexity"] is None
    assert metrics == json.loads((run / "evaluation/test/metrics.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.json", '{"CIDEr": 1}'),
        ("references.json", '{"images": [{"id": 1}], "annotations": []}'),
        ("predictions.json", '[{"image_id": 1, "caption": "a dog"}]'),
    ],
)
def test_user_file_is_refused_before_decoding(run, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with (
        mock.patch.object(Evaluator, "generate_captions", pytest.fail),
        pytest.raises(UserError, match="overwrite=true"),
    ):
        evaluate_run(run, ["out=."])
    assert (tmp_path / name).read_text() == content
    evaluate_run(run, ["out=.", "overwrite=true"])
    assert (tmp_path / name).read_text() != content


def test_edited_result_is_a_user_file(run):
    evaluate_run(run)
    path = run / "evaluation/test/predictions.json"
    path.write_text(json.dumps([record | {"caption": "corrected"} for record in read_json(path)]))
    assert "predictions.json exists" in run_failing_command("evaluate", run)


def test_only_own_uncertainty_file_is_deleted(run, tmp_path):
    path = tmp_path / "uncertainty.json"
    evaluate_run(run, ["out=."], ensemble=[run])
    assert path.exists()
    evaluate_run(run, ["out=."])
    assert not path.exists()
    path.write_text("[1]")
    evaluate_run(run, ["out=.", "split=val"])
    with pytest.raises(UserError, match=r"uncertainty\.json exists"):
        evaluate_run(run, ["out=."], ensemble=[run])
    assert path.read_text() == "[1]"


def test_meteor_is_kept_until_its_inputs_change(run, tmp_path):
    with (
        mock.patch("captioner.evaluation.request.require_meteor"),
        mock.patch("captioner.evaluation.job.compute_meteor", return_value=0.25),
    ):
        evaluate_run(run, ["meteor=true"])
    assert evaluate_run(run)["METEOR"] == 0.25
    write_table(tmp_path / "data/captions.csv", "circle")
    assert "METEOR" not in evaluate_run(run)


def test_interrupted_evaluation_leaves_no_mismatched_metrics(run, tmp_path):
    evaluate_run(run, ["out=results"])
    expected = read_directory(tmp_path / "results")
    with mock.patch.object(Evaluator, "compute_scores", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            evaluate_run(run, ["out=results"])
        assert read_directory(tmp_path / "results") == expected
        with pytest.raises(KeyboardInterrupt):
            evaluate_run(run, ["out=results", "split=val"])
    assert read_directory(tmp_path / "results").keys() == {MANIFEST, "predictions.json", "references.json"}
    assert evaluate_run(run, ["out=results", "split=val"])["split"] == "val"


@pytest.mark.parametrize("has_manifest", [True, False])
def test_crash_at_any_write_is_consistent_and_can_be_retried(run, tmp_path, has_manifest):
    evaluate_run(run, ["out=old"])
    if not has_manifest:
        (tmp_path / "old" / MANIFEST).unlink()
    original_replace, snapshots = Path.replace, []

    def replace_after_snapshot(source, target):
        if target.parent.name == "old":
            snapshots.append(shutil.copytree(target.parent, tmp_path / f"snapshot{len(snapshots)}"))
        return original_replace(source, target)

    with mock.patch.object(Path, "replace", replace_after_snapshot):
        expected = evaluate_run(run, ["out=old", "split=val"])
    assert len(snapshots) >= 4
    for snapshot in snapshots:
        assert not (snapshot / "metrics.json").exists()
        assert evaluate_run(run, [f"out={snapshot}", "split=val"]) == expected


@pytest.mark.parametrize(
    ("change", "has_manifest"), [("references", True), ("references", False), ("image", True), ("weights", True)]
)
def test_out_of_date_scores_are_not_reused(run, tmp_path, change, has_manifest):
    evaluate_run(run, ["out=snapshot"])
    expected = evaluate_run(run)
    run = run.rename(tmp_path / "moved")
    directory = run / "evaluation/test"
    if not has_manifest:
        (directory / MANIFEST).unlink()
    assert get_metrics(run) == expected
    main(["summarize", str(run)])
    if change == "references":
        write_table(tmp_path / "data/captions.csv", "circle")
    elif change == "image":
        write_image(tmp_path / "data/purple.png")
    else:
        content = load_checkpoint_dict(run / "best.ckpt")
        next(iter(content["state_dict"].values())).add_(0.01)
        torch.save(content, run / "best.ckpt")
    assert get_metrics(run) is None
    assert "out of date" in run_failing_command("summarize", run)
    assert "out of date" in run_failing_command("compare", "snapshot", directory)
    main(["summarize", "snapshot"])
    for _ in range(2):
        main(["report", str(run), "--split", "test"])
    assert get_metrics(run) is not None
    assert ("a purple circle" in (tmp_path / "report.html").read_text()) == (change == "references")
    if change == "references":
        assert "different references" in run_failing_command("compare", "snapshot", directory)
        assert "different images or references" in run_failing_command("summarize", "snapshot", run)


def test_deleted_image_invalidates_scores(run, tmp_path):
    evaluate_run(run)
    (tmp_path / "data/purple.png").unlink()
    assert get_metrics(run) is None


def test_scores_without_manifest_must_exclude_training_images(run, tmp_path):
    evaluate_run(run)
    (run / "evaluation/test" / MANIFEST).unlink()
    shutil.copy(tmp_path / "data/red.png", tmp_path / "data/purple.png")
    assert "copies of training images" in run_failing_command("summarize", run)


def test_scores_remain_available_without_the_data(run, tmp_path):
    expected = evaluate_run(run)
    shutil.rmtree(tmp_path / "data")
    assert get_metrics(run) == expected


@pytest.mark.parametrize("is_export", [False, True])
def test_each_data_file_has_its_own_directory(run, tmp_path, is_export):
    if is_export:
        main(["export", str(run), "export"])
    write_table(tmp_path / "data/other.csv", "circle")
    for name in ["captions.csv", "other.csv"] * 2:
        evaluate_run("export" if is_export else run, ["data.root=data", f"data.file=data/{name}"])
    paths = sorted(tmp_path.glob("**/evaluation/test*/references.json"))
    assert [read_json(path)["annotations"][0]["caption"] for path in paths] == ["a orange square", "a orange circle"]
