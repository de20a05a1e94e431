"""The steps at which a run saves a snapshot of its generator."""

from torch import nn

from captioner.bayes.snapshots import get_mutable_state
from captioner.config.schema import SnapshotsConfig, TrainConfig
from captioner.errors import UserError
from captioner.model.assembly import get_enabled_components
from captioner.training.batch_schedule import BatchSchedule

_COPY_COUNT = 3  # in best.ckpt, in last.ckpt, and in the file that is about to replace one of them


def validate_snapshot_config(config: TrainConfig) -> None:
    """Raise `UserError` if the snapshots of a run with `config` could not form an ensemble."""
    violations = {
        "are of the generator, and this run has none. Choose a generator": "generator"
        not in get_enabled_components(config),
        "share one backbone, so it cannot be fine-tuned. Set finetune.stages=0": config.finetune.stages,
        "replace the weight average. Set averaging.decay=null": config.averaging.decay,
    }
    for message, is_violated in violations.items():
        if is_violated:
            raise UserError(f"Snapshots and posterior samples {message}.")


class SnapshotSchedule:
    """Selects as `steps` each multiple of `config.every_n_epochs` after the burn-in.

    If their number exceeds the `max_count` that `config.budget_mb` allows, the interval is raised to its smallest
    multiple that fits, so that the snapshots still span the whole run.
    """

    def __init__(self, batch_schedule: BatchSchedule, generator: nn.Module, config: SnapshotsConfig) -> None:
        snapshot_mb = _COPY_COUNT * sum(tensor.nbytes for tensor in get_mutable_state(generator).values()) / 1e6
        self.max_count = int(config.budget_mb / snapshot_mb)
        if self.max_count < 1:
            raise UserError(
                f"One snapshot needs {snapshot_mb:.3g} MB in the run directory. "
                f"Raise snapshots.budget_mb; got {config.budget_mb:g}."
            )
        self.burn_in_steps = int(config.burn_in * batch_schedule.total_steps)
        base_interval = batch_schedule.count_steps(config.every_n_epochs)
        self.steps = self._select_steps(base_interval, batch_schedule.total_steps)
        while len(self.steps) > self.max_count:
            self.steps = self._select_steps(self.steps.step + base_interval, batch_schedule.total_steps)

    def _select_steps(self, interval: int, total_steps: int) -> range:
        return range(interval * (self.burn_in_steps // interval + 1), total_steps + 1, interval)
