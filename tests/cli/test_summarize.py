import json

import pytest

from captioner.cli.commands.summarize import main
from captioner.errors import UserError
from captioner.storage.json_files import write_json

PROTOCOL = {"data": "scenes", "split": "test", "images": 100, "decode": {"kind": "beam", "beam_size": 3}}


def write_metrics(run, score, **changes):
    result = PROTOCOL | {"CIDEr": score, "step": 7, "intervals": {"CIDEr": [0, 9]}} | changes
    write_json(run / "evaluation" / result["split"] / "metrics.json", result)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, score in enumerate((1.0, 2.0, 6.0)):
        write_metrics(tmp_path / str(seed), score)
    (tmp_path / ".submitit").mkdir()
    (tmp_path / "multirun.yaml").touch()
    return tmp_path


@pytest.mark.parametrize(
    "paths", [["."], ["0", "1/evaluation/test", "2/evaluation/test/metrics.json"], [".", "1/../0"]]
)
def test_mean_and_spread(sweep, capsys, paths):
    main([*paths, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert len(result.pop("files")) == 3
    assert result == PROTOCOL | {"CIDEr": {"mean": 3, "sd": pytest.approx(7**0.5), "min": 1, "max": 6, "n": 3}}


def test_one_run_has_no_deviation(sweep, capsys):
    write_metrics(sweep / "0", 0.5, split="val")
    main(["0", "--split", "val"])
    assert capsys.readouterr().out.splitlines()[1].split() == ["CIDEr", "0.5000", "-", "0.5000", "0.5000", "1"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "coco2017"}, "different data sets"),
        ({"split": "val"}, "different splits"),
        ({"images": 99}, "different numbers of images"),
        ({"decode": {"kind": "beam", "beam_size": 5}}, "different decode settings"),
        ({"CIDEr": float("nan")}, "no finite CIDEr"),
        ({"perplexity": None}, "no finite perplexity"),
        ({"CIDEr": "high"}, "holds no scores"),
    ],
)
def test_incomparable_results_are_rejected(sweep, change, message):
    write_json(sweep / "other.json", PROTOCOL | {"CIDEr": 1.0} | change)
    with pytest.raises(UserError, match=message):
        main([".", "other.json"])


@pytest.mark.parametrize(
    ("path", "message"),
    [(".", "captioner evaluate 3 split=test"), (".submitit", "holds no results"), ("absent", "Cannot read absent")],
)
def test_missing_results_are_named(sweep, path, message):
    write_json(sweep / "3" / "config.yaml", {})
    with pytest.raises(UserError, match=message):
        main([path])
