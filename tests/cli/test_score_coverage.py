"""Which images `score` and `compare` score, and how they report the others."""

import json

import pytest

from captioner.cli import main
from tests.runs import run_failing_command

CAPTIONS = ["a red kite in the sky", "two cats sleep on a sofa", "a boy kicks a ball", "a bus on a wet road"]
ANNOTATIONS = [{"image_id": index, "caption": caption} for index, caption in enumerate(CAPTIONS)]
FLAGGED = [
    {"image_id": 0, "caption": "too blurry to describe", "is_precanned": True, "is_rejected": False},
    {"image_id": 1, "caption": "thanks", "is_precanned": False, "is_rejected": True},
    {"image_id": 9, "caption": "too blurry to describe", "is_precanned": True},
]
PREDICTIONS = {0: "too blurry to describe", 1: "two cats on a sofa", 2: "a boy kicks a can"}


def write_files(directory, predictions, annotations):
    directory.mkdir(exist_ok=True)
    records = [{"image_id": image, "caption": caption} for image, caption in predictions.items()]
    (directory / "p.json").write_text(json.dumps(records))
    (directory / "r.json").write_text(json.dumps({"annotations": annotations}))
    return [str(directory / "p.json"), str(directory / "r.json")]


def run_json_command(capsys, *argv):
    main([*argv, "--json"])
    return json.loads(capsys.readouterr().out)


def test_images_without_a_prediction_are_counted(tmp_path, capsys):
    paths = write_files(tmp_path, PREDICTIONS, ANNOTATIONS)
    scores = run_json_command(capsys, "score", *paths)
    assert (scores["images"], scores["images_without_prediction"]) == (3, 1)
    main(["score", *paths])
    assert "1 of 4 referenced images have no prediction" in capsys.readouterr().out


def test_flagged_references_are_ignored(tmp_path, capsys):
    expected = run_json_command(capsys, "score", *write_files(tmp_path, PREDICTIONS, ANNOTATIONS))
    paths = write_files(tmp_path, PREDICTIONS | {9: "too blurry to describe"}, ANNOTATIONS + FLAGGED)
    assert run_json_command(capsys, "score", *paths) == expected | {"images_with_only_flagged_references": 1}
    assert run_json_command(capsys, "compare", paths[0], *paths)["CIDEr"]["b"] == pytest.approx(expected["CIDEr"])
    assert "nothing to score" in run_failing_command("score", *write_files(tmp_path, {9: "a"}, ANNOTATIONS + FLAGGED))


@pytest.mark.parametrize("depth", [900, 20_000])
def test_a_deeply_nested_prediction_gives_a_short_message(tmp_path, depth):
    paths = write_files(tmp_path, PREDICTIONS, ANNOTATIONS)
    (tmp_path / "p.json").write_text("[" * depth + "]" * depth)
    assert len(run_failing_command("score", *paths).replace(paths[0], "")) < 400
