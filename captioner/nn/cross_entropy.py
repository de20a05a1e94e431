"""Cross-entropy and its gradient in one pass."""

from typing import Any

import torch
from torch import Tensor

_CPU_BLOCK_SIZE = 2**18  # logits per block: in single precision they fit one core's cache


def compute_cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    """Return the loss [M] of each of `targets` [M] under `logits` [M, V].

    It equals `torch.nn.functional.cross_entropy` with `reduction="none"`. That function allocates several
    single-precision tensors of the logits' size, which on a CPU costs as much as the model.
    """
    return _CrossEntropy.apply(logits, targets, label_smoothing, logits.requires_grad)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float, needs_gradient: bool) -> Tensor:
        vocabulary_size = logits.shape[1]
        row_count = max(1, _CPU_BLOCK_SIZE // vocabulary_size) if logits.device.type == "cpu" else len(logits)
        gradient, losses = torch.empty_like(logits), []
        for block_logits, block_targets, block_gradient in zip(
            logits.split(row_count), targets[:, None].split(row_count), gradient.split(row_count), strict=True
        ):
            log_probabilities = block_logits.float().log_softmax(1)
            losses.append(-log_probabilities.gather(1, block_targets)[:, 0].lerp(log_probabilities.mean(1), smoothing))
            if needs_gradient:  # the probabilities minus the smoothed one-hot targets
                residuals = log_probabilities.exp_().sub_(smoothing / vocabulary_size)
                residuals.scatter_add_(1, block_targets, residuals.new_full(block_targets.shape, smoothing - 1))
                block_gradient.copy_(residuals)
        ctx.save_for_backward(gradient)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient.mul_(loss_gradient[:, None].to(gradient.dtype)), None, None, None
