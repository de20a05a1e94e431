"""The default progress bar."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from tqdm import tqdm

from captioner.training.callbacks.base import RunCallback


class ProgressBarCallback(RunCallback):
    """One bar for the whole run, on standard error, and only if that is a terminal.

    Lightning's bars restart at each epoch, and write to standard output even if that is a cluster's log file. Any of
    them in the `callbacks` group replaces this one.
    """

    bar: "tqdm[Any] | None" = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, total = self.state.progress.step, self.state.batch_schedule.total_steps
        self.bar = tqdm(desc="Training", unit="step", initial=step, total=total, disable=None)

    def on_step_boundary(self, trainer: Trainer) -> None:
        if self.bar is not None and not self.bar.disable:
            self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
            self.bar.update(self.state.progress.step - self.bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
