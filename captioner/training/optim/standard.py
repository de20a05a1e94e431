"""torch's optimizers, as options of the `optimizer` config group."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from captioner.registry import register
from captioner.training.optim.samplers import ParameterGroups


@register("optimizer", "adamw")
def build_adamw(groups: ParameterGroups, lr: float, betas: Sequence[float], weight_decay: float) -> Optimizer:
    return torch.optim.AdamW(groups, lr, (betas[0], betas[1]), weight_decay=weight_decay, fused=True)


@register("optimizer", "rmsprop")
def build_rmsprop(groups: ParameterGroups, lr: float, alpha: float, eps: float, weight_decay: float) -> Optimizer:
    return torch.optim.RMSprop(groups, lr, alpha, eps, weight_decay)


@register("optimizer", "sgd")
def build_sgd(groups: ParameterGroups, lr: float, momentum: float, weight_decay: float) -> Optimizer:
    return torch.optim.SGD(groups, lr, momentum, weight_decay=weight_decay)
