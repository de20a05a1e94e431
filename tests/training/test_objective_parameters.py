"""A user's objective with parameters of its own."""

from pathlib import Path

import pytest
import torch
from torch import nn

from captioner.training.objectives import Objective
from tests.runs import TINY, assert_same_run, load_checkpoint_dict, read_metrics_rows, run_failing_command, run_training
from tests.training.interruption import TRAINING_STEP, train_with_interruptions


class MeanLength(Objective):
    """Regresses one parameter on this rank's caption lengths, so the local gradients differ between ranks."""

    def __init__(self):  # deliberately without super().__init__()
        self.length = nn.Parameter(torch.zeros(()))

    def prepare(self, model, data):
        self.head = nn.Linear(1, 1)

    def forward(self, model, step):
        step.logged["spread"] = float(
            torch.stack(step.distributed.all_gather_object(self.length.detach())).std(correction=0)
        )
        lengths = step.captions.mask.sum(1, keepdim=True).float()
        return (self.length - lengths).square().mean() + self.head(lengths).square().mean()


OVERRIDES = [f"+objectives.length.kind={__name__}.MeanLength", "+objectives.length.weight=1", "decode=greedy"]


def get_parameters(run):
    return load_checkpoint_dict(run / "last.ckpt")["training"]["objectives"]["length"]


def test_parameters_are_updated_saved_and_resumed(tmp_path):
    assert train_with_interruptions(tmp_path / "run", OVERRIDES, TRAINING_STEP, every=3) == 2
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *OVERRIDES))
    actual, expected = get_parameters(tmp_path / "run"), get_parameters(tmp_path / "uninterrupted")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual.keys() == {"length", "head.weight", "head.bias"}
    # Under a gradient of constant sign, Adam moves a parameter by about the learning rate at each step.
    learning_rates = [float(row["train/lr"]) for row in read_metrics_rows(tmp_path / "run") if row["train/lr"]]
    assert actual["length"].item() == pytest.approx(sum(learning_rates), rel=0.05)


def test_parameters_are_synchronized_across_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    run_training(tmp_path, *OVERRIDES, "optimizer=sgd", "trainer.devices=2", "trainer.max_steps=3")
    assert [row["train/spread"] for row in read_metrics_rows(tmp_path) if row["train/loss"]] == ["0.0"] * 3
    assert get_parameters(tmp_path)["length"] > 0


def test_a_class_that_is_not_an_objective_is_rejected(tmp_path):
    overrides = ["+objectives.own.kind=torch.nn.ReLU", "+objectives.own.weight=1"]
    assert "objectives.own.kind must be a subclass" in run_failing_command(
        "train", *TINY, f"run_dir={tmp_path}", *overrides
    )
