"""The schedule of the learning rate, or of a sampler's step size."""

import math

from captioner.errors import UserError
from captioner.training.batch_schedule import BatchSchedule


class LearningRateSchedule:
    """The learning rate's multiplier: a linear warmup, times a decay from 1 to `final`.

    The warmup lasts `warmup_steps`, and at most a tenth of the run. The decay is half a cosine over the run. With
    `cycle_epochs` it restarts in each cycle (Zhang et al., 2020). With `gamma` it is a (b + t)^-gamma instead, where a
    and b follow from its two endpoints (Welling and Teh, 2011).

    The schedule is stateless. A run that is extended continues at its current step on the longer run's curve.
    """

    def __init__(
        self,
        batch_schedule: BatchSchedule,
        warmup_steps: int,
        final: float,
        cycle_epochs: float | None = None,
        gamma: float | None = None,
    ) -> None:
        if gamma and not (0 < final <= 1 and 0.1 <= gamma <= 1):
            raise UserError(
                "A polynomial schedule needs schedule.gamma from 0.1 to 1, and final above 0 and up to 1; "
                f"got {gamma} and {final}."
            )
        self.warmup_steps = max(1, min(warmup_steps, batch_schedule.total_steps // 10))
        self.cycle_steps = batch_schedule.count_steps(cycle_epochs) if cycle_epochs else batch_schedule.total_steps
        self.final, self.gamma = final, gamma

    def __call__(self, step: int) -> float:
        """Return the multiplier of optimizer step number `step`, counted from 0."""
        warmup, cycle_step = min(1, (step + 1) / self.warmup_steps), step % self.cycle_steps
        if self.gamma:
            return warmup * (1 + cycle_step / self.cycle_steps * (self.final ** (-1 / self.gamma) - 1)) ** -self.gamma
        return warmup * (self.final + (1 - self.final) * (1 + math.cos(math.pi * cycle_step / self.cycle_steps)) / 2)
