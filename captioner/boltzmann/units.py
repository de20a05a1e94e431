"""The three types of Boltzmann machine layer. Each maps its total input u [B, D] to a distribution over its values.

Values are centered before they are multiplied by weights: their mean at zero input is subtracted. This only
reparameterizes the biases, and keeps a weight update from shifting all units' means (Montavon and Mueller, 2012).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class Units(nn.Module):
    """A layer of `width` units. `length` [B, 1] is the word count L of each row, and only `WordCountUnits` reads it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def subtract_offset(self, values: Tensor) -> Tensor:
        """Return the centered `values` [B, D]."""
        return values

    def compute_bias_factor(self, values: Tensor) -> Tensor | float:
        """Return the multiplier of the next layer's bias when this layer has `values`."""
        return 1.0

    def compute_mean(self, total_input: Tensor, length: Tensor) -> Tensor:
        """Return the expected values [B, D] given `total_input`."""
        raise NotImplementedError

    def sample_values(self, total_input: Tensor, length: Tensor) -> Tensor:
        """Return a sample [B, D] of the values given `total_input`."""
        raise NotImplementedError

    def compute_negative_log_likelihood(self, total_input: Tensor, values: Tensor) -> Tensor:
        """Return -log p(`values` | `total_input`) [B], without the terms that are constant in `total_input`."""
        raise NotImplementedError


class GaussianUnits(Units):
    """v ~ Normal(u, 1)."""

    def compute_mean(self, total_input: Tensor, length: Tensor) -> Tensor:
        return total_input

    def sample_values(self, total_input: Tensor, length: Tensor) -> Tensor:
        return total_input + torch.randn_like(total_input)

    def compute_negative_log_likelihood(self, total_input: Tensor, values: Tensor) -> Tensor:
        return (values - total_input).square().sum(1) / 2


class BinaryUnits(Units):
    """p(h = 1) = sigmoid(u + logit(`activity`))."""

    def __init__(self, width: int, activity: float) -> None:
        super().__init__(width)
        self.activity, self.activity_logit = activity, math.log(activity / (1 - activity))

    def subtract_offset(self, values: Tensor) -> Tensor:
        return values - self.activity

    def compute_mean(self, total_input: Tensor, length: Tensor) -> Tensor:
        return (total_input + self.activity_logit).sigmoid_()

    def sample_values(self, total_input: Tensor, length: Tensor) -> Tensor:
        return sample_bernoulli(self.compute_mean(total_input, length))

    def compute_negative_log_likelihood(self, total_input: Tensor, values: Tensor) -> Tensor:
        logits = total_input + self.activity_logit
        return functional.binary_cross_entropy_with_logits(logits, values, reduction="none").sum(1)


class WordCountUnits(Units):
    """The replicated softmax: v holds the counts of L samples from softmax(u + log frequencies).

    The next layer's bias is multiplied by L, here divided by the mean L so that all biases have gradients of one scale.
    """

    frequencies: Tensor
    mean_length: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_buffer("frequencies", torch.full((width,), 1 / width))
        self.register_buffer("mean_length", torch.ones(()))

    def fit_statistics(self, counts: Tensor) -> None:
        """Set `frequencies` and `mean_length` from the word `counts` [B, V] of training images."""
        smoothed_counts = counts.sum(0).double() + 0.5
        self.frequencies.copy_(smoothed_counts / smoothed_counts.sum())
        self.mean_length.copy_(count_words(counts).double().mean().clamp(min=1))

    def subtract_offset(self, values: Tensor) -> Tensor:
        return torch.addcmul(values, count_words(values), self.frequencies, value=-1)

    def compute_bias_factor(self, values: Tensor) -> Tensor:
        return count_words(values) / self.mean_length

    def compute_probabilities(self, total_input: Tensor) -> Tensor:
        """Return the distribution [B, V] of a single word given `total_input`."""
        return (total_input + self.frequencies.log()).softmax(1)

    def compute_mean(self, total_input: Tensor, length: Tensor) -> Tensor:
        return self.compute_probabilities(total_input) * length

    def sample_values(self, total_input: Tensor, length: Tensor) -> Tensor:
        length = length.round()
        word_indices = self.compute_probabilities(total_input).multinomial(max(1, int(length.max())), replacement=True)
        mask = torch.arange(word_indices.shape[1], device=word_indices.device) < length
        increments = mask.to(total_input.dtype).expand_as(word_indices)
        return torch.zeros_like(total_input).scatter_add_(1, word_indices, increments)

    def compute_negative_log_likelihood(self, total_input: Tensor, values: Tensor) -> Tensor:
        return -(values * (total_input + self.frequencies.log()).log_softmax(1)).sum(1)


def count_words(counts: Tensor) -> Tensor:
    """Return the total L [B, 1] of each row of the word `counts` [B, V]."""
    return counts.sum(1, keepdim=True)


def sample_bernoulli(probabilities: Tensor) -> Tensor:
    """Return samples of 0 or 1, with the shape and dtype of `probabilities`."""
    return torch.rand_like(probabilities).lt_(probabilities)
