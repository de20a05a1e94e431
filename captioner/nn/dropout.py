"""Dropout that is fast on a CPU."""

import torch
from torch import Tensor, nn

from captioner.errors import UserError


class Dropout(nn.Dropout):
    """Zeroes each element with probability `rate`, like `nn.Dropout`.

    On a CPU, torch draws one random number per element, sequentially. This splits each 64-bit draw among four elements.
    """

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise UserError(f"A dropout rate must be 0 or more and under 1; got {rate}.")
        super().__init__(rate)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 0 or values.device.type != "cpu":
            return super().forward(values)
        random_bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        keep_mask = random_bits.view(torch.int16)[: values.numel()].view(values.shape) >= int(self.p * 2**16) - 2**15
        return (values * keep_mask.view(torch.uint8).to(values.dtype)).mul_(1 / (1 - self.p))
