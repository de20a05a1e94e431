"""A vision-language model on a CUDA device. These tests need no download."""

import pytest
import torch

from captioner import Captioner
from tests.runs import load_checkpoint_dict
from tests.training.test_vlm_runs import ONE_SGD_STEP, list_test_images, table, train_vlm  # noqa: F401 (a fixture)

pytestmark = pytest.mark.gpu


def test_a_step_and_its_captions_equal_the_cpus(tmp_path, table):  # noqa: F811
    runs = [train_vlm(tmp_path / name, table, *ONE_SGD_STEP, f"trainer.accelerator={name}") for name in ("gpu", "cpu")]
    torch.testing.assert_close(
        *(load_checkpoint_dict(run / "last.ckpt")["state_dict"] for run in runs), atol=2e-3, rtol=0
    )
    on_gpu, on_cpu = (Captioner.load(runs[0], device).n_best(list_test_images(table), 1) for device in ("cuda", "cpu"))
    assert [best.score for (best,) in on_gpu] == pytest.approx([best.score for (best,) in on_cpu], abs=0.05)


def test_bf16_training_lowers_the_loss(tmp_path, table):  # noqa: F811
    run = train_vlm(tmp_path, table, "trainer.accelerator=gpu", "trainer.precision=bf16-mixed", "trainer.max_steps=20")
    history = load_checkpoint_dict(run / "last.ckpt")["training"]["progress"]["history"]
    losses = [entry["values"]["train/loss"] for entry in history if "train/loss" in entry["values"]]
    assert sum(losses[-2:]) < sum(losses[:2])
