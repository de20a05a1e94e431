import pytest
import torch

from captioner.nn.cross_entropy import compute_cross_entropy


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_losses_and_gradients_equal_torchs(smoothing):
    torch.manual_seed(0)
    logits, targets, weights = (
        (3 * torch.randn(300, 2000)).requires_grad_(),
        torch.randint(2000, (300,)),
        torch.rand(300),
    )
    actual = compute_cross_entropy(logits, targets, smoothing)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses, logits, weights) for losses in (actual, expected)))
