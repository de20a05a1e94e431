import json

import pytest

from captioner.cli import main
from captioner.storage.json_files import write_json
from tests.cli.test_score import make_records

REFERENCE_CAPTIONS = [(image, f"a dog{image} runs after ball{image}") for image in range(12)]


@pytest.fixture(autouse=True)
def result_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(
        tmp_path / "a/predictions.json", make_records(*((image, "one cat sleeps") for image, _ in REFERENCE_CAPTIONS))
    )
    write_json(tmp_path / "a/references.json", {"annotations": make_records(*REFERENCE_CAPTIONS)})
    write_json(tmp_path / "b/predictions.json", make_records(*reversed(REFERENCE_CAPTIONS)))
    write_json(tmp_path / "fewer.json", make_records(*REFERENCE_CAPTIONS[1:]))


@pytest.mark.parametrize("paths", [["a", "b"], ["a/predictions.json", "b/predictions.json", "a/references.json"]])
def test_reference_captions_score_above_wrong_ones(capsys, paths):
    main(["compare", *paths[:2], "--json", "--resamples=99", *paths[2:]])
    result = json.loads(capsys.readouterr().out)["ROUGE_L"]
    assert result.pop("p_value") <= 0.02
    assert result == {"a": 0, "b": 1, "difference": 1, "interval": [1, 1]}


def test_a_system_does_not_differ_from_itself(capsys):
    main(["compare", "b", "b", "a/references.json", "--resamples=20"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["ROUGE_L", "1.0000", "1.0000", "0.0000", "[0.0000,", "0.0000]", "1"] in rows


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a", "fewer.json"], r"Only in a/predictions.json:\n  0$"),
        (["fewer.json", "b", "a/references.json"], r"Only in b/predictions.json:\n  0$"),
        (["b", "a"], "no references.json beside"),
        (["a", "."], "RUN/evaluation/test"),
    ],
)
def test_invalid_input_is_rejected(paths, message):
    with pytest.raises(SystemExit, match=message):
        main(["compare", *paths])
