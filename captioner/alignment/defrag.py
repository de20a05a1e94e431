"""The DeFrag image-sentence score."""

import torch
from torch import Tensor, nn

from captioner.packing import Packing
from captioner.registry import register


@register("alignment", "defrag")
class DeFrag(nn.Module):
    """The score of Karpathy, Joulin and Fei-Fei, "Deep Fragment Embeddings" (2014): sum_t sum_i max(0, v_i . s_t)."""

    def forward(self, affinity: Tensor, mask: Tensor, packing: Packing) -> Tensor:
        """Return the scores [N, B], given the packed words' `affinity` [M, R, B] and the region `mask` [B, R]."""
        return packing.sum((affinity.relu() * mask.T).sum(1, dtype=torch.float32))
