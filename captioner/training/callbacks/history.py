"""Records the values of `self.log` in the run's history, and forwards it to files and loggers."""

import math
import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import Logger

from captioner.training.callbacks.base import RunCallback
from captioner.training.run.directory import RunDirectory
from captioner.training.run.logs import HistoryEntry, RunLogs
from captioner.training.run.tracker import Tracker, get_logger_specs
from captioner.training.state import TrainingState


class BufferLogger(Logger):
    """The Trainer's first logger. It holds the values that were logged since the last history entry."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, float] = {}
        self.timestamp = 0.0

    @property
    def name(self) -> str:
        return ""  # with `version`, this makes RUN/checkpoints the default directory of `ModelCheckpoint`

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Buffer `metrics` for the optimizer step in progress. The entry supplies its own step and epoch."""
        self.values |= {name: float(value) for name, value in metrics.items() if name not in ("step", "epoch")}
        self.timestamp = time.time()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Ignore `params`: the run directory has `config.yaml`."""


class LoggingCallback(RunCallback):
    """Appends one history entry for a step's training values and one for its validation.

    The history is saved in `last.ckpt` and every destination is written from it, so that a resumed run's logs have no
    gap and no repeated step. Lightning's loggers alone would repeat the steps since the last save.
    """

    def __init__(self, state: TrainingState, run_directory: RunDirectory) -> None:
        super().__init__(state)
        self.run_directory, self.logger = run_directory, BufferLogger()
        self.destinations: list[RunLogs | Tracker] = []
        self._validation_fields: dict[str, Any] = {}

    def open_destinations(self, trainer: Trainer) -> None:
        """Bring the log files and the configured loggers up to date with the history. Call it on rank 0 only."""
        path, history = self.run_directory.path, self.state.progress.history
        self.destinations.append(RunLogs(path, history))
        for spec in get_logger_specs(self.state.config.logger):
            tracker = Tracker(spec, path, self.run_directory.identity)
            self.destinations.append(tracker)
            trainer.loggers.append(tracker)
            for entry in history:
                tracker.add_entry(entry)

    def close(self) -> None:
        """Close every destination, and report to the loggers whether the run has finished."""
        for destination in self.destinations:
            if isinstance(destination, Tracker):
                destination.close(self.state.is_finished)
            else:
                destination.close()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._append_entry()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._validation_fields = {"samples": outputs["samples"]}

    def on_step_boundary(self, trainer: Trainer) -> None:
        self._append_entry()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._append_entry()

    def _append_entry(self) -> None:
        values, fields = self.logger.values, self._validation_fields
        self.logger.values, self._validation_fields = {}, {}
        if not values:
            return
        self.state.require_finite(math.isfinite(values.get("train/loss", 0)))
        step, epoch = self.state.progress.step, self.state.epoch
        entry: HistoryEntry = {"step": step, "epoch": epoch, "time": self.logger.timestamp, "values": values, **fields}
        self.state.progress.history.append(entry)
        for destination in self.destinations:
            destination.add_entry(entry)
