"""Several optimizers behind the interface of one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer


class CombinedOptimizer(Optimizer):
    """Steps `optimizers`, whose parameters are disjoint, and shares their parameter groups.

    Lightning's automatic optimization takes a single optimizer. This one does not advertise fused gradient unscaling,
    so under `16-mixed` Lightning unscales and clips the gradients before a fused optimizer receives them.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        shared_defaults = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in optimizer.defaults for optimizer in optimizers)
        }
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], shared_defaults)
        self.optimizers = optimizers

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate `closure` once, step every optimizer, and return the closure's loss."""
        loss = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return loss
