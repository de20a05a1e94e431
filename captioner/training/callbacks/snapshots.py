"""Collects snapshots of the generator."""

from captioner.bayes.snapshots import Snapshots
from captioner.training.callbacks.base import RunCallback


class SnapshotCallback(RunCallback):
    """Adds the generator's weights to the run's ensemble at the steps that `state.snapshot_schedule` selects."""

    def on_weights_updated(self, step: int) -> None:
        schedule, generator, base = self.state.snapshot_schedule, self.state.model.generator, self.state.base_checkpoint
        assert schedule is not None
        assert generator is not None
        if step in schedule.steps:
            base.snapshots = (base.snapshots or Snapshots([], {})).append_snapshot(step, generator, schedule.max_count)
