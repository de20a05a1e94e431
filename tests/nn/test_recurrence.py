import pytest
import torch
from torch import nn

from captioner.nn.recurrence import make_recurrent_linear


def compute_gradients(linear, inputs, *weights):
    """Return the loss and gradients of a loop over `linear` whose batch shrinks, and whose last step is unused."""
    state, total = inputs, 0
    for row_count in (5, 5, 3, 1):
        state = linear(state[:row_count]).tanh()
        total = total + state.float().square().sum()
    linear(state)
    return total, torch.autograd.grad(total, [inputs, *weights])


@pytest.mark.parametrize("shape", [(5, 4), (5, 2, 4)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_recurrent_linear_map_has_autograds_gradients(shape, bias):
    torch.manual_seed(0)
    weights, inputs = list(nn.Linear(4, 4, bias).double().parameters()), torch.randn(shape).double().requires_grad_()
    expected = compute_gradients(lambda rows: nn.functional.linear(rows, *weights), inputs, *weights)
    torch.testing.assert_close(compute_gradients(make_recurrent_linear(*weights), inputs, *weights), expected)


def test_gradients_have_full_precision_under_autocast():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(4, 4), torch.randn(5, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        linear = make_recurrent_linear(*layer.parameters())
        assert linear(inputs).dtype == torch.bfloat16
    expected = compute_gradients(layer, inputs, *layer.parameters())
    torch.testing.assert_close(compute_gradients(linear, inputs, *layer.parameters()), expected, atol=0.1, rtol=0.05)


def test_a_frozen_weight_passes_gradients_to_its_bias_and_inputs():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(4, 4), torch.randn(5, 4, requires_grad=True)
    layer.weight.requires_grad_(False)
    actual = compute_gradients(make_recurrent_linear(*layer.parameters()), inputs, layer.bias)
    torch.testing.assert_close(actual, compute_gradients(layer, inputs, layer.bias))
