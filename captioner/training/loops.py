"""Lightning's fit loop, positioned by the run's step count. This module alone uses Lightning's private API.

The stock loop cannot resume exactly: it replays the start of an epoch, skips a validation that a signal interrupted,
and never validates a last step that is off the interval. Here the hooks of one optimizer step run in the order

    [on_train_epoch_start]  batch hooks  [validation hooks]  [on_train_epoch_end]  on_step_boundary

and `last.ckpt` is saved at the boundary or before the validation, so a resumed run repeats no completed hook.
"""

from pytorch_lightning import Trainer
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _DataFetcher

from captioner.training.callbacks.base import RunCallback
from captioner.training.state import TrainingState


def install_loops(trainer: Trainer, state: TrainingState) -> None:
    """Make `trainer` continue from `state.progress`, and leave signals to `captioner.runtime.signals`."""
    trainer.fit_loop = ResumableFitLoop(trainer, state)
    # Lightning's handlers run collectives and save in mid-step.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class ResumableEpochLoop(_TrainingEpochLoop):
    """Runs the remaining batches of one epoch, and each validation that `state` reports as due."""

    def __init__(self, trainer: Trainer, state: TrainingState) -> None:
        super().__init__(trainer, max_steps=state.batch_schedule.total_steps)
        self.state = state
        self.skipped_batch_count = 0  # of the next epoch, completed by an earlier job

    @property
    def done(self) -> bool:
        if self.state.is_validation_due:
            return False
        return self.state.is_finished or self._num_ready_batches_reached()

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.increment_by(self.skipped_batch_count)
        self.skipped_batch_count = 0

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if self.state.is_validation_due:  # the previous job was interrupted before it completed
            return
        self._batches_that_stepped = self.state.progress.step
        super().advance(data_fetcher)
        if self._should_accumulate():
            return
        connector = self.trainer._logger_connector
        if self.state.is_validation_due and not connector.should_update_logs:
            connector.log_metrics(connector.metrics["log"])
        # Lightning would report the values again at later steps, which do not log.
        self._results.reset(metrics=False, fx="training_step")

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        if self._should_accumulate():
            return
        self.validate_if_due(data_fetcher)
        if not self.done:
            self.dispatch_step_boundary()

    def validate_if_due(self, data_fetcher: _DataFetcher) -> None:
        """Run the validation loop if the schedule requires it, or if a callback has just stopped the run."""
        progress = self.state.progress
        progress.stop_requested |= self.trainer.should_stop
        self._batches_that_stepped = progress.step - 1  # Lightning increments it next
        super().on_advance_end(data_fetcher)
        progress.stop_requested |= self.trainer.should_stop

    def dispatch_step_boundary(self) -> None:
        """Call `on_step_boundary` on the run's callbacks."""
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, RunCallback):
                callback.on_step_boundary(self.trainer)

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        return self.state.is_validation_due

    def _broadcast_sigterm_tensor(self) -> None:
        """Skip a host synchronization per step: Lightning's SIGTERM handler is not installed."""


class ResumableFitLoop(_FitLoop):
    """Runs epochs until `state` is finished. Lightning's epoch, batch and step counters continue across jobs."""

    epoch_loop: ResumableEpochLoop

    def __init__(self, trainer: Trainer, state: TrainingState) -> None:
        super().__init__(trainer, max_epochs=trainer.max_epochs)
        self.state, self.epoch_loop = state, ResumableEpochLoop(trainer, state)
        step, schedule = state.progress.step, state.batch_schedule
        # An epoch whose last validation is still due has not ended.
        epoch = (step - state.is_validation_due) // schedule.steps_per_epoch
        self.epoch_progress.increment_by(epoch)
        self.epoch_loop.skipped_batch_count = (step - epoch * schedule.steps_per_epoch) * schedule.batches_per_step
        self.epoch_loop.batch_progress.total.increment_by(step * schedule.batches_per_step)
        self.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
        self.epoch_loop._batches_that_stepped = step
        if self.restarted_mid_epoch:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()

    @property
    def done(self) -> bool:
        return self.state.is_finished

    @property
    def restarted_mid_epoch(self) -> bool:
        return self.epoch_loop.skipped_batch_count > 0

    def on_advance_end(self) -> None:
        super().on_advance_end()
        assert self._data_fetcher is not None
        self.epoch_loop.validate_if_due(self._data_fetcher)
        self.epoch_loop.dispatch_step_boundary()
