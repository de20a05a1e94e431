"""Conversion of boolean masks to additive ones."""

import torch
from torch import Tensor


def make_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a tensor of `dtype` to add to scores: 0 where the boolean `mask` is true, and -inf elsewhere."""
    return mask.to(dtype).log()
