import pytest
import torch
from torch import nn

from tests.runs import build_tiny_model


@pytest.mark.parametrize(("name", "reference_class"), [("lstm", nn.LSTMCell), ("gru", nn.GRUCell)])
def test_cells_equal_torchs(name, reference_class):
    generator, reference = build_tiny_model(f"generator={name}").generator, reference_class(32, 32)
    reference.weight_ih, reference.bias_ih = generator.input_projection.weight, generator.input_projection.bias
    reference.weight_hh, reference.bias_hh = generator.recurrent_projection.weight, generator.recurrent_projection.bias
    inputs, *state = torch.randn(1 + len(generator.state_names), 5, 32)
    expected = reference(inputs, tuple(state)) if name == "lstm" else (reference(inputs, *state),)
    torch.testing.assert_close(
        generator.apply_cell(generator.recurrent_projection, generator.input_projection(inputs), *state), expected
    )
