"""Stochastic gradient Fisher scoring."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from captioner.bayes.sampler import AdaptiveSampler


class SGFS(AdaptiveSampler):
    """Fisher scoring (Ahn, Korattikara and Welling, 2012), in which minibatch noise is part of the chain's noise.

        theta += (-lr g + Normal(0, 2 lr T / N)) / (1 + lr (N / T + n) s / 2)

    n is `batch`, the batch size in the unit of N. s is the variance of g across batches, which is the diagonal of the
    Fisher information divided by n. This is the paper's update with B the identity, plus a temperature. With a small
    `lr` it reduces to SGLD. As `lr` grows the injected noise vanishes, as with B = 0, and the minibatch noise alone
    samples the Gaussian approximation of the posterior.

    s is estimated from differences of consecutive gradients, in which the chain's drift cancels. This overestimates s
    by a fraction of about 2 n / N.
    """

    def __init__(self, params: ParamsT, batch: float, **options: Any) -> None:
        super().__init__(params, **options)
        if self.temperature == 0:
            raise ValueError("temperature must be above 0, since it includes the minibatch noise; got 0")
        self.batch = batch

    def compute_statistic(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[parameter]
        previous_gradient, state["previous_gradient"] = state.get("previous_gradient", 0), gradient.clone()
        return torch.square(gradient - previous_gradient).div_(2)

    def update_parameter(self, parameter: Tensor, gradient: Tensor, noise: Tensor, lr: float, step: int) -> None:
        variance = self.update_running_mean(parameter, gradient, step)
        divisor = variance.mul(lr * (self.examples / self.temperature + self.batch) / 2).add_(1)
        parameter.addcdiv_(noise.mul_(math.sqrt(lr)).add_(gradient, alpha=-lr), divisor)
