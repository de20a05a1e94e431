"""Training and inference on a CUDA device. These tests need no download."""

import math

import pytest
import torch
from PIL import Image

from captioner import Captioner
from captioner.decoding.beam import BeamSearch
from captioner.training.module import CaptioningModule
from tests.runs import (
    CONVERGING_OVERRIDES,
    build_tiny_model,
    list_options,
    load_checkpoint_dict,
    make_random_batch,
    read_metrics_rows,
    run_evaluation,
    run_training,
)
from tests.training.interruption import TRAINING_STEP, train_with_interruptions
from tests.training.test_resume import VARIANTS

pytestmark = pytest.mark.gpu
GPU = ["trainer=gpu", "trainer.accelerator=gpu", "trainer.cuda_graphs=true"]


@pytest.mark.parametrize("cuda_graphs", ["true", "false"])
def test_training_learns(tmp_path, cuda_graphs):
    losses = [
        float(row["train/loss"] or "nan")
        for row in read_metrics_rows(
            run_training(tmp_path, *CONVERGING_OVERRIDES[:-1], *GPU[:2], f"trainer.cuda_graphs={cuda_graphs}")
        )
    ]
    assert losses[-2] < 0.6 * losses[0]
    assert run_evaluation(tmp_path, tmp_path / "out", *GPU[1:])[0]["t2i_R@5"] > 2 * 5 / 60


@pytest.mark.parametrize("name", list_options("generator"))
def test_decoding_equals_the_cpus(name):
    generator, regions = build_tiny_model(f"generator={name}").generator, make_random_batch().regions
    search = BeamSearch(3, length_penalty=1, max_length=8)
    expected = search(generator, regions)
    actual = search(generator.cuda(), regions.to(torch.device("cuda")))
    torch.testing.assert_close(actual, expected, check_device=False, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("variant", [*VARIANTS, "vocabulary.cased=true decode.block_ngrams=2 decode.min_length=2"])
def test_every_variant_updates_its_weights_and_scores_as_on_the_cpu(tmp_path, monkeypatch, variant):
    initial_weights = {}

    def record_initial_weights(module):
        assert module.device.type == "cuda"
        for name, parameter in module.model.generator.named_parameters(prefix="generator"):
            if parameter.requires_grad:
                initial_weights[name] = parameter.detach().cpu().clone()

    monkeypatch.setattr(CaptioningModule, "on_train_start", record_initial_weights)
    run = run_training(tmp_path / "run", *variant.split(), *GPU)
    final_weights = load_checkpoint_dict(run / "last.ckpt")["state_dict"]
    updated = [weight for name, weight in initial_weights.items() if not torch.equal(weight, final_weights[name])]
    assert len(updated) > len(initial_weights) / 2  # a generator may leave the box projection unused
    assert any(weight.ndim == 1 for weight in updated)  # weight decay alone would change only the matrices

    actual, expected = (
        run_evaluation(run, tmp_path / accelerator, f"trainer.accelerator={accelerator}")[0]["perplexity"]
        for accelerator in ("gpu", "cpu")
    )
    assert 1 < expected < math.inf
    assert actual == pytest.approx(expected, rel=0.02)  # a fine-tuned backbone may run in bf16 on only one device


@pytest.mark.parametrize("generator", ["lstm", "updown", "transformer"])
def test_compiling_trains_the_same_model(tmp_path, generator):
    overrides = [*GPU, f"generator={generator}", "generator.dropout=0", "trainer.precision=32-true", "optimizer=sgd"]
    runs = (
        run_training(tmp_path / is_compiled, *overrides, f"trainer.compile={is_compiled}")
        for is_compiled in ("true", "false")
    )
    torch.testing.assert_close(
        *(load_checkpoint_dict(run / "last.ckpt")["state_dict"] for run in runs), atol=1e-4, rtol=1e-3
    )


def test_grounding_and_search_equal_the_cpus(tmp_path):
    run = run_training(tmp_path, "generator@describer=gru", "describer.hidden=16")
    image = Image.new("RGB", (30, 30), "red")
    on_cpu, on_gpu = (Captioner.load(run, device) for device in ("cpu", "cuda"))
    for by in ("alignment", "perplexity"):
        scores = [captioner.search_sentences(image, ["a red circle"], by=by)[0].score for captioner in (on_cpu, on_gpu)]
        assert scores[1] == pytest.approx(scores[0], abs=0.1)
    assert on_gpu.align(image, "a red circle")[-1].end == 3
    assert on_gpu.caption_regions(image)


def test_an_interrupted_run_ends_close_to_an_uninterrupted_one(tmp_path):
    overrides = [*GPU, "trainer.precision=32-true"]
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=3) == 2
    runs = tmp_path / "run", run_training(tmp_path / "uninterrupted", *overrides)
    actual, expected = (load_checkpoint_dict(run / "last.ckpt")["state_dict"] for run in runs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("first", "second"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_a_checkpoint_moves_between_gpu_and_cpu(tmp_path, first, second):
    run_training(tmp_path, f"trainer.accelerator={first}")
    run_training(tmp_path, f"trainer.accelerator={second}", "trainer.max_epochs=3")
    assert load_checkpoint_dict(tmp_path / "last.ckpt")["global_step"] == 12
    on_cpu, on_gpu = (Captioner.load(tmp_path, device) for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_cpu.model.state_dict(), on_gpu.model.state_dict(), check_device=False)
    assert on_gpu.caption(Image.new("RGB", (30, 30), "red"))
