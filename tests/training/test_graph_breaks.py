"""In the padded layout, `torch.compile` traces each generator's loss and decoding step as one graph."""

import pytest
import torch

from captioner.text.vocabulary import START
from tests.training.test_padded_layout import GENERATORS, build_batch, build_module, pad_inputs


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("variant", GENERATORS)
def test_the_loss_and_the_decoding_step_have_no_graph_break(variant):
    (generator, compute_loss), (regions, captions) = build_module(variant), build_batch(0)
    inputs, tokens = pad_inputs(variant, regions, captions), torch.full((len(regions.mask), 1), START)
    compiled_loss = torch.compile(compute_loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled_loss(generator, *inputs), compute_loss(generator, *inputs))
    with torch.no_grad():
        compiled_step, state = torch.compile(generator.step, fullgraph=True, backend="eager"), generator.start(regions)
        torch.testing.assert_close(compiled_step(tokens, state), generator.step(tokens, state))
