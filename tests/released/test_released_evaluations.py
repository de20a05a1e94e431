"""Evaluation directories that commit 8973b96 wrote have no manifest, and must be readable and replaceable."""

import json
from pathlib import Path

import pytest

from captioner.cli import main
from captioner.evaluation.api import evaluate_run


@pytest.mark.parametrize("name", ["describer", "sgld", "dbm"])
def test_released_evaluation_is_reused_and_replaced(artifacts, capsys, name):
    directory = Path(name, "evaluation", "test")
    original = (directory / "metrics.json").read_bytes()
    expected = json.loads(original)
    main(["summarize", name, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert all(summary[key]["mean"] == value for key, value in expected.items() if type(value) is float)
    main(["report", name])
    assert "test split" in Path("report.html").read_text()
    assert (directory / "metrics.json").read_bytes() == original
    if "CIDEr" in expected:
        main(["compare", str(directory), str(directory)])
        (directory / "metrics.json").write_text(json.dumps(expected | {"METEOR": 0.25}))
    metrics = evaluate_run(name, ["trainer.accelerator=cpu"])
    assert metrics.get("METEOR") == (0.25 if "CIDEr" in expected else None)
    assert json.loads((directory / "metrics.json").read_text()) == metrics
