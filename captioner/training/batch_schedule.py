"""The images of each optimizer step, and the steps at which a run validates and ends.

All of these are functions of the seed and the step. Resuming therefore needs no state of a loader or of a random
generator, and the batches do not depend on the number of workers or processes.
"""

import math
from collections.abc import Iterator

import numpy as np

from captioner.config.schema import TrainConfig
from captioner.errors import UserError

_FORMAT_1_EPOCHS, _FORMAT_1_MIN_STEPS = 10, 400
_MIN_VALIDATION_COUNT = 5  # of a run whose epochs are lengthened
_BOLTZMANN_LENGTH_FACTOR = 1.5  # an automatic run's length, relative to the pretraining that it must contain


class BatchSchedule:
    """The batches, length and validation steps of a run on `image_count` training images.

    A pass shuffles the images and splits them into full batches, dropping the remainder. It takes `steps_per_epoch`
    optimizer steps of `batches_per_step` batches each. An epoch is one pass, except with `trainer.max_epochs=auto` on a
    data set so small that `trainer.auto_epochs` passes would not reach `trainer.min_steps`. Then it is
    `passes_per_epoch` passes, in every setting that counts epochs.
    """

    def __init__(self, image_count: int, config: TrainConfig) -> None:
        trainer = config.trainer
        self.image_count, self.seed = image_count, config.seed
        self.batches_per_step = trainer.accumulate_grad_batches
        self.batch_size = min(config.loader.batch_size, image_count // self.batches_per_step)
        if self.batch_size < 1:
            raise UserError(
                f"{image_count} images cannot fill {self.batches_per_step} batches. "
                "Lower trainer.accumulate_grad_batches."
            )
        batch_count = apply_limit(image_count // self.batch_size, trainer.limit_train_batches)
        self.steps_per_epoch = max(1, batch_count // self.batches_per_step)
        max_steps = max(0, trainer.max_steps or 0)
        self.passes_per_epoch, validation_epochs = 1, trainer.check_val_every_n_epoch
        if trainer.max_epochs != "auto":
            max_passes = trainer.max_epochs or 0
        elif trainer.auto_epochs is None:
            # A resumed run of checkpoint format 1 keeps its schedule, in which only these two counts were multiplied.
            factor = math.ceil(_FORMAT_1_MIN_STEPS / (_FORMAT_1_EPOCHS * self.steps_per_epoch))
            max_passes, validation_epochs = _FORMAT_1_EPOCHS * factor, validation_epochs * factor
        else:
            epoch_count = _extend_past_pretraining(trainer.auto_epochs, config)
            min_steps = min(trainer.min_steps or 1, max_steps or math.inf)
            # trainer.limit_train_batches asks for a shorter run, so the passes that it shortens are not repeated more.
            unlimited_steps = epoch_count * (image_count // self.batch_size // self.batches_per_step)
            self.passes_per_epoch = math.ceil(min_steps / unlimited_steps)
            max_passes = 0 if max_steps else epoch_count * self.passes_per_epoch
            if self.passes_per_epoch > 1:  # so many passes can overfit, and best.ckpt needs candidates from before that
                validation_epochs = min(validation_epochs, max(1, epoch_count // _MIN_VALIDATION_COUNT))
        limits = [limit for limit in (max_passes * self.steps_per_epoch, max_steps) if limit > 0]
        if not limits:
            raise UserError(
                "trainer.max_epochs or trainer.max_steps must be positive; "
                f"got {trainer.max_epochs} and {trainer.max_steps}."
            )
        self.total_steps = min(limits)
        interval = trainer.val_check_interval
        if interval is None:
            interval = self.count_steps(validation_epochs)
        self.validation_interval = interval if isinstance(interval, int) else apply_limit(self.count_steps(1), interval)

    def count_steps(self, epochs: float) -> int:
        """Return the number of optimizer steps in `epochs` epochs, at least 1."""
        return max(1, round(epochs * self.passes_per_epoch * self.steps_per_epoch))

    def get_epoch(self, step: int) -> float:
        """Return the fractional number of epochs that `step` optimizer steps complete."""
        return step / self.count_steps(1)

    def is_validation_step(self, step: int) -> bool:
        """Return whether the run validates after `step` optimizer steps. It always does after the last."""
        return step >= self.total_steps or (step > 0 and step % self.validation_interval == 0)

    def iterate_batches(self, start_step: int) -> Iterator[np.ndarray]:
        """Yield the image indices [B] of every global batch that follows `start_step` completed optimizer steps."""
        batches_per_pass = self.steps_per_epoch * self.batches_per_step
        permutation = None
        for batch_index in range(start_step * self.batches_per_step, self.total_steps * self.batches_per_step):
            pass_index, index_in_pass = divmod(batch_index, batches_per_pass)
            if permutation is None or index_in_pass == 0:
                permutation = np.random.RandomState([self.seed, pass_index]).permutation(self.image_count)
            yield permutation[index_in_pass * self.batch_size : (index_in_pass + 1) * self.batch_size]

    def derive_batch_seed(self, batch_index: int, rank: int) -> int:
        """Return the seed for dropout and sampling in the shard of `rank` of the run's batch `batch_index`."""
        return int(np.random.SeedSequence([self.seed, batch_index, rank]).generate_state(1, np.uint64)[0])


def _extend_past_pretraining(epoch_count: int, config: TrainConfig) -> int:
    """Return `epoch_count`, or more if the run would end before a Boltzmann machine's joint training.

    With `trainer.min_steps=null` a run is never lengthened.
    """
    objective = config.objectives.get_objectives().get("boltzmann")
    if objective is None or not objective.weight or not config.trainer.min_steps:
        return epoch_count
    pretraining = objective.get_option("pretraining")
    if not isinstance(pretraining, list) or not all(type(epochs) in (int, float) for epochs in pretraining):
        return epoch_count  # the objective reports the malformed list
    if epoch_count <= sum(pretraining) < math.inf:
        return math.ceil(_BOLTZMANN_LENGTH_FACTOR * sum(pretraining))
    return epoch_count


def apply_limit(count: int, limit: int | float | None) -> int:
    """Return `count` reduced to `limit`. As in Lightning, an integer is a maximum and a float is a fraction."""
    if limit is None:
        return count
    return min(count, limit if isinstance(limit, int) else max(limit > 0, int(count * limit)))
