from functools import partial
from unittest import mock

import pytest
import torch

from tests.runs import load_checkpoint_dict, run_training


@pytest.mark.parametrize("generator", ["updown", "transformer"])
def test_compiling_trains_the_same_model(generator, tmp_path):
    """The graphs are traced, forwards and backwards, but no kernel is built: that would need a C++ compiler."""
    overrides = [f"generator={generator}", "trainer.precision=32-true", "trainer.max_steps=3", "optimizer=sgd"]
    with mock.patch("torch.compile", side_effect=partial(torch.compile, backend="aot_eager")) as compile_mock:
        eager = run_training(tmp_path / "eager", *overrides)
        assert not compile_mock.called
        compiled = run_training(tmp_path / "compiled", *overrides, "trainer.compile=true")
        assert compile_mock.called
    torch.testing.assert_close(*(load_checkpoint_dict(run / "last.ckpt")["state_dict"] for run in (eager, compiled)))
