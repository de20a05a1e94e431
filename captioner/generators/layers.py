"""Layers that several generators share."""

import torch
from torch import Tensor, nn

from captioner.nn.dropout import Dropout
from captioner.projections.linear import RegionProjection
from captioner.structures import Regions


class Readout(nn.Module):
    """Maps hidden states [..., `hidden`] to logits [..., V].

    With `tie`, a word's output vector is its input vector in `embedding` (Press and Wolf, 2017).
    """

    def __init__(self, hidden: int, embedding: nn.Embedding, tie: bool) -> None:
        super().__init__()
        vocabulary_size, width = embedding.weight.shape
        self.width_projection = nn.Linear(hidden, width, bias=False) if tie and hidden != width else nn.Identity()
        self.output_embedding = embedding if tie else nn.Linear(hidden, vocabulary_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(self.width_projection(hidden), self.output_embedding.weight, self.bias)


class RegionMemory(nn.Module):
    """The vectors that a generator attends to: each projected region, plus an embedding of its box's coordinates."""

    def __init__(self, projection: RegionProjection, dropout: float) -> None:
        super().__init__()
        self.projection = projection
        self.box_projection = nn.Linear(4, projection.width, bias=False)
        self.norm, self.dropout = nn.LayerNorm(projection.width), Dropout(dropout)

    def forward(self, regions: Regions) -> Tensor:
        """Return the memory [B, R, D] of `regions`."""
        return self.dropout(self.norm(self.projection(regions) + self.box_projection(2 * regions.boxes - 1)))


def compute_log_frequencies(token_counts: Tensor) -> Tensor:
    """Return the log-probabilities [V] of the unigram model of `token_counts` [V], in which a count is at least 1."""
    return (token_counts.clamp(min=1) / token_counts.sum()).log()
