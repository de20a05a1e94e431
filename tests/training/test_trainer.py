"""The options that are passed to Lightning's Trainer."""

import pytest
import torch
from pytorch_lightning import Callback

from captioner.training.data_module import BatchLoader
from captioner.training.module import CaptioningModule
from captioner.training.optim.combined import CombinedOptimizer
from tests.runs import (
    TINY,
    assert_same_run,
    list_options,
    load_checkpoint_dict,
    read_metrics_rows,
    run_failing_command,
    run_training,
)
from tests.training.interruption import TRAINING_STEP, train_with_interruptions
from tests.training.synchronization import SynchronizationCounter
from tests.training.test_callbacks import FAST_OVERRIDES
from tests.training.test_resume import VARIANTS


class StrategyProbe(Callback):
    def on_train_batch_end(self, trainer, *args):
        self.log("is_ddp", float(isinstance(trainer.model, torch.nn.parallel.DistributedDataParallel)))


@pytest.mark.parametrize(("strategy", "expected"), [("auto", "0.0"), ("ddp", "1.0")])
def test_the_strategy_is_used(tmp_path, strategy, expected):
    probe = f"+callbacks.probe.kind={__name__}.StrategyProbe"
    run_training(tmp_path, *FAST_OVERRIDES, probe, f"trainer.strategy={strategy}", "trainer.max_steps=1")
    assert read_metrics_rows(tmp_path)[0]["is_ddp"] == expected
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("strategy", "message"), [("ddp_spawn", "trainer.strategy must be"), ("fsdp", "needs experiment=vlm")]
)
def test_an_unsupported_strategy_is_rejected_before_any_file_is_written(tmp_path, strategy, message):
    overrides = [f"run_dir={tmp_path / 'run'}", f"trainer.strategy={strategy}"]
    assert message in run_failing_command("train", *TINY, *overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_the_fused_optimizer_receives_unscaled_and_clipped_gradients(tmp_path, monkeypatch, precision):
    norms, step = [], CombinedOptimizer.step

    def record_norm(optimizer, closure=None):
        loss = step(optimizer, closure)
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        return loss

    monkeypatch.setattr(CombinedOptimizer, "step", record_norm)
    for limit in (0.01, 1000):
        overrides = [f"trainer.precision={precision}", f"trainer.gradient_clip_val={limit}", "trainer.max_steps=1"]
        run_training(tmp_path / str(limit), *FAST_OVERRIDES, *overrides)
    assert norms[0] == pytest.approx(0.01, rel=1e-3)
    assert 0.02 < norms[1] < 10


def test_the_gradient_scaler_is_resumed(tmp_path):
    overrides = [*FAST_OVERRIDES, "trainer.precision=16-mixed", "objectives.caption.weight=500"]  # overflows at first
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=3) == 2
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *overrides))
    actual, expected = (
        load_checkpoint_dict(tmp_path / name / "last.ckpt")["training"]["precision"]
        for name in ("run", "uninterrupted")
    )
    assert actual == expected
    assert 2**8 < actual["scale"] < 2**16


@pytest.mark.parametrize(
    "variant",
    [
        *(f"generator={name}" for name in list_options("generator")),
        *(variant for variant in VARIANTS if "objectives." in variant),
    ],
)
def test_fp16_gives_the_fp32_loss_and_finite_gradients(tmp_path, variant):
    overrides = [*variant.split(), "trainer.limit_val_batches=0"]
    fp16_run = run_training(tmp_path / "fp16", *overrides, "trainer.precision=16-mixed")
    fp32_run = run_training(tmp_path / "fp32", *overrides, "trainer.precision=32-true", "trainer.max_steps=1")
    actual, expected = (float(read_metrics_rows(run)[0]["train/loss"]) for run in (fp16_run, fp32_run))
    assert actual == pytest.approx(expected, rel=0.02)
    assert (
        load_checkpoint_dict(fp16_run / "last.ckpt")["training"]["precision"]["scale"] >= 2**12
    )  # at most 4 of 8 steps overflow


def test_only_the_objectives_synchronize_in_a_step_that_does_not_log(tmp_path, monkeypatch):
    counts, counter = [], SynchronizationCounter()

    def compute_constant_loss(module, step):
        counts.append(counter.count)
        return sum(parameter.sum() for parameter in module.parameters() if parameter.requires_grad)

    monkeypatch.setattr(CaptioningModule, "compute_loss", compute_constant_loss)
    monkeypatch.setattr(BatchLoader, "_load_batch", _make_cached_loader())
    overrides = ["optimizer=sgd", "averaging.decay=0.9", "trainer.log_every_n_steps=5", "trainer.limit_val_batches=0"]
    with counter:
        run_training(tmp_path, *FAST_OVERRIDES, *overrides, "trainer.check_val_every_n_epoch=2")
    per_step = torch.tensor(counts).diff().tolist()
    assert [count > 0 for count in per_step] == [False] * 4 + [True] + [False] * 2


def _make_cached_loader():
    """Return a `_load_batch` that loads once, because building a batch on the host also counts as a synchronization."""
    load_batch, batches = BatchLoader._load_batch, []

    def load_once(loader, indices):
        if not batches:
            batches.append(load_batch(loader, indices))
        return batches[0]

    return load_once
