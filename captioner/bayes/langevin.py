"""Stochastic gradient Langevin dynamics, with and without preconditioning."""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from captioner.bayes.sampler import AdaptiveSampler, Sampler


class SGLD(Sampler):
    """Stochastic gradient Langevin dynamics (Welling and Teh, 2011): theta += -lr g + Normal(0, 2 lr T / N)."""

    def update_parameter(self, parameter: Tensor, gradient: Tensor, noise: Tensor, lr: float, step: int) -> None:
        parameter.add_(gradient, alpha=-lr).add_(noise, alpha=math.sqrt(lr))


class PSGLD(AdaptiveSampler):
    """Preconditioned SGLD (Li et al., 2016), which is RMSprop with added noise.

        theta += -lr P g + Normal(0, 2 lr P T / N),    P = 1 / (damping + sqrt(running mean of g^2))

    Departure: the paper never freezes P, which corresponds to `burn_in=None`.
    """

    def __init__(self, params: ParamsT, damping: float = 1e-5, **options: Any) -> None:
        super().__init__(params, **options)
        if not damping > 0:
            raise ValueError(f"damping must be above 0; got {damping}")
        self.damping = damping

    def compute_statistic(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient.square()

    def update_parameter(self, parameter: Tensor, gradient: Tensor, noise: Tensor, lr: float, step: int) -> None:
        divisor = self.update_running_mean(parameter, gradient, step).sqrt().add_(self.damping)
        parameter.addcdiv_(gradient, divisor, value=-lr).addcdiv_(noise, divisor.sqrt_(), value=math.sqrt(lr))
