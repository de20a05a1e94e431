"""Suspends a run on a signal or at its time limit."""

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer

from captioner.training.callbacks.base import RunCallback
from captioner.training.state import TrainingState


class TimeLimitError(Exception):
    """`trainer.max_time` has elapsed in this job."""


class SignalCallback(RunCallback):
    """Raises `Interrupted` or `TimeLimitError` on every rank at the same step boundary.

    The `Timer` is not given to the Trainer: `trainer.should_stop` finishes a run, whereas the next job continues this.
    """

    def __init__(self, state: TrainingState) -> None:
        super().__init__(state)
        self.timer = Timer(state.config.trainer.max_time)  # type: ignore[arg-type]  # `timedelta` accepts floats

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.timer.on_train_start(trainer, pl_module)
        self.state.distributed.raise_if_interrupted()

    def on_step_boundary(self, trainer: Trainer) -> None:
        if self.state.is_finished:
            return
        self.state.distributed.raise_if_interrupted()
        seconds_left = self.timer.time_remaining()
        if seconds_left is not None and self.state.distributed.all_reduce_max(seconds_left <= 0)[0]:
            raise TimeLimitError
