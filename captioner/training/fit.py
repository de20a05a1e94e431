"""Runs one training job, from its config to a finished or a resumable run."""

import logging
from pathlib import Path
from typing import NamedTuple

from captioner.config.command import Command
from captioner.config.schema import TrainConfig
from captioner.runtime.distributed import DistributedContext
from captioner.training.batch_schedule import BatchSchedule
from captioner.training.callbacks.configured import build_configured_callbacks
from captioner.training.run.data import load_run_data
from captioner.training.run.progress import Progress, get_monitored_metric
from captioner.training.run.tracker import get_logger_specs
from captioner.training.sharding import validate_sharding
from captioner.training.snapshot_schedule import validate_snapshot_config
from captioner.training.state import TrainingState
from captioner.training.trainer import build_strategy, run_trainer

_MIN_RECOMMENDED_STEPS = 50

log = logging.getLogger(__name__)


class FitResult(NamedTuple):
    """The directory of a run, and its best validation score, which is None if it was not validated."""

    run_directory: Path
    best_score: float | None


def run_training_job(config: TrainConfig, command: Command, distributed: DistributedContext) -> float | None:
    """Return the best validation score of `train_run`, which is the job result that Hydra's sweepers optimize."""
    return train_run(config, command, distributed).best_score


def train_run(config: TrainConfig, command: Command, distributed: DistributedContext) -> FitResult:
    """Start or resume the run of `config`, which `command` composed. Every rank of `distributed` must call this."""
    with distributed.synchronize_errors():
        get_logger_specs(config.logger)  # rejects an invalid logger before the run directory is created
        validate_sharding(config, distributed)
        callbacks = build_configured_callbacks(config.callbacks)
        strategy = build_strategy(config.trainer.strategy, distributed, callbacks)
        corpus, train_split, validation_split, run_directory = load_run_data(config, command)
    config, path = run_directory.config, run_directory.path  # a resumed run keeps the settings that it began with
    metric_name = get_monitored_metric(config)
    if config.snapshots is not None:
        validate_snapshot_config(config)
    batch_schedule = BatchSchedule(len(train_split), config)
    with run_directory.acquire_lock(distributed):
        with distributed.synchronize_errors():
            checkpoint = run_directory.load_last_checkpoint()
        progress = Progress(**checkpoint.training["progress"]) if checkpoint and checkpoint.training else Progress()
        if progress.is_finished(batch_schedule, config.early_stopping):
            log.info("%s is already finished, at step %d. There is nothing to do.", path, progress.step)
        else:
            log.info("%s %s", f"Resuming from step {progress.step} in" if checkpoint else "Training in", path)
            if (total_steps := batch_schedule.total_steps) < _MIN_RECOMMENDED_STEPS:
                log.warning("This run ends at step %d. For a usable model, raise trainer.max_epochs.", total_steps)
            state = TrainingState(
                config, corpus, train_split, validation_split, checkpoint, batch_schedule, progress, distributed
            )
            run_trainer(state, run_directory, strategy, callbacks)
            is_finished = progress.is_finished(batch_schedule, config.early_stopping)
            log.info("%s %s", "Finished" if is_finished else "Out of time. The same command continues", path)
    if progress.best_score is not None:
        summary = f"{metric_name} {progress.best_score:.4f}, at step {progress.best_step}"
        log.info("Best validation %s (split: %s).", summary, corpus.split_source)
    return FitResult(path, progress.best_score)
