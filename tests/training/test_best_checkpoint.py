"""Which validation becomes `best.ckpt`."""

import math

import pytest

from captioner.training.run.progress import Progress
from tests.runs import load_checkpoint_dict, read_metrics_rows, run_training


@pytest.mark.parametrize("overrides", [["early_stopping.patience=1"], ["generator=none"]])
def test_one_validation_image_does_not_retain_the_first_checkpoint(tmp_path, overrides):
    run_training(tmp_path, "data.val=1", "trainer.max_epochs=3", *overrides)
    metric_name = "val/recall_sum" if "generator=none" in overrides else "val/CIDEr"
    assert len({row[metric_name] for row in read_metrics_rows(tmp_path) if row[metric_name]}) == 1
    assert load_checkpoint_dict(tmp_path / "best.ckpt")["global_step"] == 12


@pytest.mark.parametrize(
    ("metric_name", "validations", "best_step", "stale"),
    [
        ("CIDEr", [(0.5, 9), (0.4, 8), (0.3, 7)], 1, 2),
        ("CIDEr", [(0.0, 9), (0.0, 8), (0.0, 7)], 3, 0),
        ("CIDEr", [(0.0, 7), (0.0, 8), (0.0, 9)], 3, 2),
        ("CIDEr", [(0.5, 9), (0.5, 9), (0.5, 9)], 1, 2),
        ("Bleu_4", [(3e-9, 9), (2e-9, 8)], 2, 0),
        ("perplexity", [(math.nan, math.nan), (8, 8), (9, 9)], 2, 1),
    ],
)
def test_selection_rule(metric_name, validations, best_step, stale):
    progress = Progress()
    for score, perplexity in validations:
        progress.step += 1
        progress.record_validation(score, metric_name, perplexity)
    assert (progress.best_step, progress.stale) == (best_step, stale)
