"""Stock and user-defined Lightning callbacks."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from captioner import Captioner
from captioner.evaluation.evaluator import Evaluator
from tests.runs import TINY, assert_same_run, load_checkpoint_dict, read_metrics_rows, run_failing_command, run_training
from tests.training.interruption import TRAINING_STEP, send_sigterm, simulate_kill, train_with_interruptions

FAST_OVERRIDES = ["decode=greedy", "decode.max_length=2", "alignment=none"]


class HookRecorder(Callback):
    """Keeps the hooks that it has seen as its state, and stops the run in the hook that equals `stop_at`."""

    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def record_event(self, trainer, hook):
        self.events.append(f"{hook}-{trainer.current_epoch}-{trainer.global_step}")
        trainer.should_stop |= self.events[-1] == self.stop_at

    def on_train_epoch_start(self, trainer, pl_module):
        self.record_event(trainer, "start")

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.record_event(trainer, f"batch{batch_idx}")

    def on_validation_end(self, trainer, pl_module):
        self.record_event(trainer, "validation")

    def on_train_epoch_end(self, trainer, pl_module):
        self.record_event(trainer, "end")
        self.log("event_count", float(len(self.events)))

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state_dict):
        self.events = state_dict["events"]


class NumpyState(Callback):
    def state_dict(self):
        return {"values": np.zeros(2)}


RECORDER_OVERRIDES = [*FAST_OVERRIDES, f"+callbacks.recorder.kind={__name__}.HookRecorder"]


def get_events(run):
    return load_checkpoint_dict(run / "last.ckpt")["training"]["callbacks"]["HookRecorder"]["events"]


@pytest.mark.parametrize(
    ("method", "every", "interrupt"),
    [
        (TRAINING_STEP, 99, simulate_kill),
        (TRAINING_STEP, 1, send_sigterm),
        (TRAINING_STEP, 4, send_sigterm),
        (TRAINING_STEP, 4, simulate_kill),
        ((Evaluator, "compute_scores"), 2, simulate_kill),
    ],
)
def test_each_hook_fires_once_wherever_the_run_is_interrupted(tmp_path, method, every, interrupt):
    overrides = [*RECORDER_OVERRIDES, "trainer.max_steps=6", "checkpoint.every_n_steps=3"]
    assert bool(train_with_interruptions(tmp_path, overrides, method, every, interrupt)) == (every != 99)
    assert get_events(tmp_path) == [
        *("start-0-0", "batch0-0-1", "batch1-0-2", "batch2-0-3", "batch3-0-4", "validation-0-4", "end-0-4"),
        *("start-1-4", "batch0-1-5", "batch1-1-6", "validation-1-6", "end-1-6"),
    ]
    rows = [(row["step"], row["event_count"]) for row in read_metrics_rows(tmp_path) if row["event_count"]]
    assert rows == [("4", "7.0"), ("6", "12.0")]


@pytest.mark.parametrize(("stop_at", "last_step"), [("batch1-0-2", 2), ("end-0-4", 4)])
def test_a_callback_finishes_the_run_after_a_last_validation(tmp_path, capsys, stop_at, last_step):
    overrides = [*RECORDER_OVERRIDES, f"+callbacks.recorder.stop_at={stop_at}", "trainer.check_val_every_n_epoch=2"]
    run_training(tmp_path, *overrides, "trainer.log_every_n_steps=3")
    assert [load_checkpoint_dict(tmp_path / name)["global_step"] for name in ("best.ckpt", "last.ckpt")] == [
        last_step
    ] * 2
    assert [row["step"] for row in read_metrics_rows(tmp_path) if row.get("train/loss")] == ["3"] * (last_step > 3)
    run_training(tmp_path, *overrides)
    assert "already finished" in capsys.readouterr().err


def test_stock_early_stopping_keeps_its_count_across_jobs(tmp_path):
    overrides = [*FAST_OVERRIDES, "optimizer.lr=0", "trainer.max_epochs=9", "callbacks=early_stopping"]
    train_with_interruptions(tmp_path, [*overrides, "callbacks.early_stopping.patience=2"], TRAINING_STEP, every=3)
    assert load_checkpoint_dict(tmp_path / "last.ckpt")["global_step"] == 12


def test_stock_callbacks_run_in_two_processes(tmp_path):
    overrides = ["optimizer.lr=0", "trainer.max_epochs=9", "trainer.devices=2", "logger=csv"]
    overrides += ["callbacks=[early_stopping,model_checkpoint,lr_monitor]", "callbacks.early_stopping.patience=1"]
    assert load_checkpoint_dict(run_training(tmp_path, *FAST_OVERRIDES, *overrides) / "last.ckpt")["global_step"] == 8
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt"}


def test_several_stock_callbacks_observe_without_changing_the_run(tmp_path, capsys):
    overrides = [*FAST_OVERRIDES, "trainer.max_epochs=3"]
    callbacks = ["callbacks=[lr_monitor,rich_progress_bar,model_checkpoint]", "callbacks.model_checkpoint.save_top_k=2"]
    callbacks += ["callbacks.model_checkpoint.monitor=val/perplexity", "callbacks.model_checkpoint.mode=min"]
    run = tmp_path / "run"
    assert train_with_interruptions(run, [*overrides, *callbacks], TRAINING_STEP, every=5) == 2
    assert "Epoch 2/2" in capsys.readouterr().out
    rows = [row for row in read_metrics_rows(run) if row["train/lr"]]
    assert len(rows) == 12
    assert [row["lr-CombinedOptimizer/pg1"] for row in rows] == [row["train/lr"] for row in rows]
    assert {path.name for path in run.glob("checkpoints/*")} == {"epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt"}
    actual = Captioner.load(run / "checkpoints/epoch=2-step=12.ckpt", "cpu").model.state_dict()
    expected = load_checkpoint_dict(run_training(tmp_path / "uninterrupted", *overrides) / "last.ckpt")["state_dict"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_time_limit_suspends_the_run_without_finishing_it(tmp_path):
    for expected_step in (1, 2):
        run_training(tmp_path / "run", *RECORDER_OVERRIDES, "trainer.max_time='00:00:00:00'")
        assert load_checkpoint_dict(tmp_path / "run/last.ckpt")["global_step"] == expected_step
    assert_same_run(
        run_training(tmp_path / "run", *RECORDER_OVERRIDES),
        run_training(tmp_path / "uninterrupted", *RECORDER_OVERRIDES),
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+callbacks.own.kind=torch.nn.ReLU"], "callbacks.own.kind must be a subclass"),
        (["+callbacks.own.kind=pytorch_lightning.callbacks.WeightAveraging"], "Set averaging.decay"),
        (["callbacks=early_stopping", "+callbacks.early_stopping.typo=1"], "Wrong options for callbacks.early"),
        (["callbacks=early_stopping", "callbacks.early_stopping.monitor=CIDEr"], "val/CIDEr"),
        ([f"+callbacks.own.kind={__name__}.NumpyState"], "NumpyState must hold only tensors"),
        (["callbacks=model_checkpoint", "+callbacks.model_checkpoint={dirpath:.,filename:best}"], "would overwrite"),
    ],
)
def test_invalid_callbacks_are_rejected(tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    assert message in run_failing_command("train", *TINY, *FAST_OVERRIDES, f"run_dir={tmp_path}", *overrides)
