"""The restricted Boltzmann machine."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.boltzmann.units import Units


class RBM(nn.Module):
    """E(v, h) = -v^T W h - b . v - k a . h for centered v and h, plus each layer's energy at zero input.

    The type of `lower` makes it a Gaussian RBM, a binary one, or a replicated softmax, whose k is proportional to L.
    Under autocast the inputs are returned in float32, because the biases are added after the matrix product.
    """

    def __init__(self, lower: Units, upper: Units) -> None:
        super().__init__()
        self.units = lower, upper  # a tuple, so that they are not registered as submodules of every adjacent RBM
        self.weight = nn.Parameter(0.01 * torch.randn(upper.width, lower.width))
        self.lower_bias = nn.Parameter(torch.zeros(lower.width))
        self.upper_bias = nn.Parameter(torch.zeros(upper.width))

    def compute_upper_input(self, lower_values: Tensor) -> Tensor:
        """Return the contribution of `lower_values` to the upper layer's input."""
        lower_units = self.units[0]
        product = functional.linear(lower_units.subtract_offset(lower_values), self.weight)
        return product + lower_units.compute_bias_factor(lower_values) * self.upper_bias

    def compute_lower_input(self, upper_values: Tensor) -> Tensor:
        """Return the contribution of `upper_values` to the lower layer's input."""
        return self.units[1].subtract_offset(upper_values) @ self.weight + self.lower_bias

    def compute_energy(self, lower_values: Tensor, upper_values: Tensor) -> Tensor:
        """Return the energy terms [B] that have parameters. Their gradient is minus the sufficient statistics."""
        lower_units, upper_units = self.units
        energy = -(self.compute_upper_input(lower_values) * upper_units.subtract_offset(upper_values)).sum(1)
        return energy - (lower_units.subtract_offset(lower_values) * self.lower_bias).sum(1)
