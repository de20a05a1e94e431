"""The base class of the built-in callbacks."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from captioner.training.state import TrainingState


class RunCallback(Callback):
    """A callback that keeps its state in `state`, and has two hooks per optimizer step. It runs on every rank."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % self.state.batch_schedule.batches_per_step == 0:
            self.on_weights_updated(self.state.progress.step)

    def on_weights_updated(self, step: int) -> None:
        """Called after optimizer step number `step`, counted from 1, and before any validation of it."""

    def on_step_boundary(self, trainer: Trainer) -> None:
        """Called after all other hooks of an optimizer step, including those of its validation and its epoch's end."""
