"""Stochastic gradient Hamiltonian Monte Carlo."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from captioner.bayes.sampler import Sampler


class SGHMC(Sampler):
    """Hamiltonian dynamics with `friction` (Chen, Fox and Guestrin, 2014).

        v += -lr g - friction v + Normal(0, 2 friction lr T / N),    theta += v

    The stored momentum is v / sqrt(lr). Its stationary distribution does not depend on `lr`, so a learning rate
    schedule does not change the chain's temperature.
    """

    def __init__(self, params: ParamsT, friction: float = 0.1, **options: Any) -> None:
        super().__init__(params, **options)
        if not 0 < friction <= 1:
            raise ValueError(f"friction must be above 0 and at most 1; got {friction}")
        self.friction = friction

    def update_parameter(self, parameter: Tensor, gradient: Tensor, noise: Tensor, lr: float, step: int) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        momentum = state["momentum"].mul_(1 - self.friction)
        momentum.add_(gradient, alpha=-math.sqrt(lr)).add_(noise, alpha=math.sqrt(self.friction))
        parameter.add_(momentum, alpha=math.sqrt(lr))
