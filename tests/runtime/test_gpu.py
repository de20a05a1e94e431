"""What one GPU can check of the cluster code."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from captioner.config.composition import compose
from captioner.errors import UserError
from captioner.runtime import launcher
from captioner.runtime.devices import find_gpus, get_default_device, resolve_device
from captioner.runtime.distributed import DistributedContext
from captioner.runtime.rendezvous import StoreAddress
from captioner.vision.extractor import Extractor
from tests.runs import load_checkpoint_dict, run_failing_command, run_training
from tests.vision.sources import build_extractor, extract_regions, fill_store, save_images

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def test_training_and_inference_choose_the_gpu():
    gpus = find_gpus()
    assert (len(set(gpus.uuids.values())), gpus.problem) == (torch.cuda.device_count(), "")
    assert get_default_device().type == resolve_device(None).type == resolve_device("cuda").type == "cuda"
    assert launcher.launch_job(lambda distributed: distributed.device, compose("train", []).trainer) == GPU
    with pytest.raises(UserError, match="cuda:0"):
        resolve_device("cuda:99")


def test_a_hidden_gpu_is_named_as_the_cause(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = "from captioner.runtime.devices import *; print(get_default_device(), find_gpus().problem)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.startswith("cpu ")
    assert "CUDA_VISIBLE_DEVICES=''" in output


def test_two_ranks_on_one_gpu_are_refused(tmp_path):
    message = run_failing_command("train", "experiment=tiny", "trainer.devices=[0,0]", f"run_dir={tmp_path}")
    assert "would share the GPU" in message


def test_one_process_group_reduces_gpu_and_host_tensors(tmp_path):
    launcher._init_process_group(DistributedContext(GPU), StoreAddress(str(tmp_path / "store")))
    try:
        for tensor in (torch.arange(3, device=GPU), torch.arange(3)):
            dist.all_reduce(tensor)
            assert tensor.tolist() == [0, 1, 2]
        objects = [None]
        dist.all_gather_object(objects, "value")
        assert objects == ["value"]
    finally:
        dist.destroy_process_group()


def test_ddp_with_one_nccl_rank_gives_the_weights_of_a_single_device(tmp_path):
    overrides = ["trainer.accelerator=gpu", "trainer.precision=32-true", "trainer.max_steps=3", "optimizer=sgd"]
    overrides += ["model.feature_dropout=0", "encoder.dropout=0", "generator.dropout=0"]
    actual, expected = (
        load_checkpoint_dict(run_training(tmp_path / name, *overrides, f"trainer.strategy={name}") / "last.ckpt")
        for name in ("ddp", "single_device")
    )
    assert actual["global_step"] == 3
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("first_device", ["cpu", "cuda"])
def test_features_of_one_device_serve_the_other(tmp_path, monkeypatch, first_device):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    paths, cpu_extractor = save_images(tmp_path / "images"), build_extractor("regions=grid")
    extractors = [cpu_extractor, Extractor(cpu_extractor.description, GPU)]
    first, second = extractors if first_device == "cpu" else reversed(extractors)
    expected = fill_store(first, paths)[1]
    live_features = extract_regions(second, paths).features.float()
    assert (live_features - expected.features).norm() < 0.05 * live_features.norm()
    monkeypatch.delattr(Extractor, "extract_batches")
    torch.testing.assert_close(fill_store(second, paths)[1], expected, rtol=0, atol=0)
