import pytest
import torch

from captioner.packing import Packing


def make_ragged_batch(seed):
    torch.manual_seed(seed)
    mask = torch.arange(7) < torch.randint(1, 7, (6, 1))
    return mask, Packing(mask), torch.randn(6, 7, 3)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_unrolling_equals_a_loop_over_each_caption(seed, reverse):
    def apply_cell(step, hidden, memory):
        return (step + memory).tanh(), hidden * memory + 1

    (mask, packing, inputs), initial_state, expected = make_ragged_batch(seed), torch.randn(2, 6, 3), []
    for caption in range(6):
        steps, states = inputs[caption][mask[caption]], [initial_state[:, caption]]
        for step in steps.flip(0) if reverse else steps:
            states.append(torch.stack(apply_cell(step, *states[-1])))
        expected += states[:0:-1] if reverse else states[1:]
    actual = packing.unroll(apply_cell, packing.pack(inputs), initial_state[:, packing.caption[:6]].unbind(), reverse)
    torch.testing.assert_close(packing.order_by_caption(actual), torch.stack(expected)[:, 0])


@pytest.mark.parametrize("seed", range(3))
def test_adjacent_pairs_are_one_step_apart_in_one_caption(seed):
    mask, packing, _ = make_ragged_batch(seed)
    previous, current = packing.get_adjacent_pairs(packing.pack(torch.arange(42).view(6, 7)))
    assert torch.equal(previous + 1, current)
    assert len(current.unique()) == mask[:, 1:].sum()
