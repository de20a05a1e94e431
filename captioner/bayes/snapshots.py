"""A module's weights at several steps of one run."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn


def get_mutable_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `module` without frozen parameters. A shared tensor appears under its first name."""
    frozen_parameters = {parameter for parameter in module.parameters() if not parameter.requires_grad}
    names = {tensor: name for name, tensor in reversed(module.state_dict(keep_vars=True).items())}
    return {name: tensor for tensor, name in reversed(names.items()) if tensor not in frozen_parameters}


class Snapshots(NamedTuple):
    """The mutable state of a module at each of `steps`."""

    steps: list[int]
    weights: dict[str, Tensor]  # each [len(steps), ...], on the CPU

    def append_snapshot(self, step: int, module: nn.Module, max_count: int) -> "Snapshots":
        """Return a copy that ends with the state of `module` at `step`, and has only the latest `max_count` steps."""
        start = max(0, len(self.steps) + 1 - max_count)
        weights = {}
        for name, tensor in get_mutable_state(module).items():
            retained = [self.weights[name][start:]] if self.steps else []
            weights[name] = torch.cat([*retained, tensor.detach().cpu()[None]])
        return Snapshots([*self.steps[start:], step], weights)

    def build_modules[ModuleT: nn.Module](self, module: ModuleT) -> list[ModuleT]:
        """Return a copy of `module` with the weights of each step. The copies share its frozen parameters.

        Raises `ValueError` if the names or shapes of the weights differ from those of `module`.
        """
        state = get_mutable_state(module)
        expected_shapes = {name: (len(self.steps), *tensor.shape) for name, tensor in state.items()}
        if expected_shapes != {name: stack.shape for name, stack in self.weights.items()}:
            raise ValueError("The names or shapes of the snapshot weights differ from those of the module.")
        copies = []
        for index in range(len(self.steps)):
            # `deepcopy` substitutes the entries of its memo instead of copying them.
            memo: dict[int, Tensor] = {id(parameter): parameter for parameter in module.parameters()}
            for name, tensor in state.items():
                value = self.weights[name][index]
                memo[id(tensor)] = nn.Parameter(value) if isinstance(tensor, nn.Parameter) else value
            copies.append(copy.deepcopy(module, memo))
        return copies
