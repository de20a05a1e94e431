"""The base classes of the samplers, which define the target posterior and the injected noise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT


class Sampler(Optimizer):
    """Samples from exp(-U / T), where U = N loss + |theta|^2 / (2 prior_std^2) and T is `temperature`.

    The loss is a batch's mean negative log-likelihood, and N is `examples`, the size of the data set in the unit of
    that mean. All update equations use g, the gradient of U / N. So `lr` has the scale of an ordinary learning rate for
    any N, and is N / 2 times the papers' step size. A parameter group may set its own `lr` and `prior_std`.

    The noise depends only on `seed` and the step number. All ranks therefore add the same noise, and the state dict is
    sufficient to resume a chain.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        examples: float,
        prior_std: float = 1.0,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "prior_std": prior_std, "step": 0})
        if not (lr >= 0 and temperature >= 0):
            raise ValueError(f"lr and temperature must be 0 or more; got {lr} and {temperature}")
        if not examples > 0:
            raise ValueError(f"examples must be above 0; got {examples}")
        for group in self.param_groups:
            if not group["prior_std"] > 0:
                raise ValueError(f"the prior_std of every parameter group must be above 0; got {group['prior_std']}")
        self.examples, self.temperature, self.seed = examples, temperature, seed

    def update_parameter(self, parameter: Tensor, gradient: Tensor, noise: Tensor, lr: float, step: int) -> None:
        """Update `parameter` in place. `noise` has variance 2 T / N. It and `gradient` may be overwritten."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the result of `closure`, if there is one."""
        with torch.enable_grad():
            loss = closure() if closure else None
        noise_std = math.sqrt(2 * self.temperature / self.examples)
        for group_index, group in enumerate(self.param_groups):
            group["step"] += 1
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            seed = np.random.SeedSequence([self.seed, group_index, group["step"]]).generate_state(1, np.uint64)[0]
            generator = torch.Generator(parameters[0].device).manual_seed(int(seed))
            for parameter in parameters:
                gradient = parameter.grad.add(parameter, alpha=1 / (self.examples * group["prior_std"] ** 2))
                noise = torch.empty_like(parameter).normal_(0, noise_std, generator=generator)
                self.update_parameter(parameter, gradient, noise, group["lr"], group["step"])
        return loss


class AdaptiveSampler(Sampler):
    """Preconditions each step with a running mean that is frozen after `burn_in` steps, or never if that is None.

    A preconditioner that keeps adapting needs a correction term for its own gradient, and biases the samples without
    one. A frozen one cannot shrink a step that has become too large, so it needs a lower `lr`. The mean always covers
    at least 1 / (1 - `decay`) steps, because an estimate from fewer steps would make the chain diverge.
    """

    def __init__(self, params: ParamsT, burn_in: int | None, decay: float = 0.99, **options: Any) -> None:
        super().__init__(params, **options)
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be 0 or more and under 1; got {decay}")
        self.burn_in, self.decay = burn_in, decay

    def compute_statistic(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Return this step's value of the statistic that the running mean of `parameter` averages."""
        raise NotImplementedError

    def update_running_mean(self, parameter: Tensor, gradient: Tensor, step: int) -> Tensor:
        """Update the running mean of `parameter` with `gradient`, unless it is frozen at `step`, and return it."""
        state = self.state[parameter]
        if "running_mean" not in state:
            state.update(running_mean=torch.zeros_like(parameter), update_count=0)
        if self.burn_in is None or step <= self.burn_in or state["update_count"] * (1 - self.decay) < 1:
            state["update_count"] += 1
            weight = (1 - self.decay) / (1 - self.decay ** state["update_count"])  # with Adam's bias correction
            state["running_mean"].lerp_(self.compute_statistic(parameter, gradient), weight)
        return state["running_mean"]
