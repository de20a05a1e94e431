import pytest
import torch

from captioner.nn.dropout import Dropout


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_at_its_rate_in_every_column_and_preserves_the_mean(rate):
    torch.manual_seed(0)
    outputs = Dropout(rate)(torch.ones(20001, 4))
    torch.testing.assert_close((outputs == 0).float().mean(0), torch.full((4,), rate), atol=0.015, rtol=0)
    assert outputs.mean().item() == pytest.approx(1, abs=0.015)
