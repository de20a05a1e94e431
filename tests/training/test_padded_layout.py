"""The layout of a CUDA graph gives the loss and gradients of the packed layout. On a GPU, so does the graph."""

from functools import partial

import pytest
import torch

from captioner.nn.cross_entropy import compute_cross_entropy
from captioner.nn.cuda_graphs import CapturedLoss
from captioner.structures import Captions
from captioner.training.objectives.padded_losses import (
    compute_ranking_loss,
    pad_captions,
    pad_length,
    sum_caption_losses,
)
from tests.runs import build_tiny_model, list_options, make_random_batch
from tests.training.synchronization import count_synchronizations

GENERATORS = [f"generator={name}" for name in list_options("generator") if name != "pretrained_lm"]
ALIGNERS = [
    f"{group}={name}"
    for group in ("encoder", "alignment", "ranking_loss")
    for name in list_options(group)
    if name != "pretrained"
]
VARIANTS = [*GENERATORS, *ALIGNERS]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_module(variant):
    model = build_tiny_model(variant)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if variant in GENERATORS:
        return model.generator, partial(sum_caption_losses, label_smoothing=0.1)
    return model.aligner, compute_ranking_loss


def build_batch(seed):
    regions, captions = make_random_batch(image_count=5, region_count=4, seed=seed)
    regions.mask[seed, -1] = False
    return regions, captions


def compute_packed_loss(variant, module, regions, captions):
    if variant in GENERATORS:
        return compute_cross_entropy(module(regions, captions), captions.tokens[captions.mask], 0.1).sum()
    return module.loss(module(module.encode_images(regions), module.encode_sentences(captions.tokens)), captions.owner)


def pad_inputs(variant, regions, captions):
    if variant in GENERATORS:
        padded = pad_captions(captions, len(regions.mask))
        return *regions, *padded, padded.tokens
    return *regions, *Captions(pad_length(captions.tokens), captions.owner)


def compute_gradients(loss, module):
    return loss, torch.autograd.grad(0.5 * loss, list(module.parameters()), materialize_grads=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_padded_layout_equals_the_packed_layout(variant, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its convolutions round to TF32
    (module, _), (padded_module, compute_loss) = build_module(variant), build_module(variant)
    padded_module.to(device)
    compute = CapturedLoss(padded_module, compute_loss) if device == "cuda" else partial(compute_loss, padded_module)
    for seed in (0, 1, 0):  # the last replays a graph on changed weights
        batch = build_batch(seed)
        expected = compute_gradients(compute_packed_loss(variant, module, *batch), module)
        actual = compute_gradients(compute(*(x.to(device) for x in pad_inputs(variant, *batch))), padded_module)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3, check_device=False)
        for parameter in (*module.parameters(), *padded_module.parameters()):
            parameter.data *= 0.9


def test_capturing_leaves_tied_parameters_in_their_module():
    module, compute_loss = build_module("generator=lstm")
    parameters, inputs = list(module.parameters()), pad_inputs("generator=lstm", *build_batch(0))
    expected = torch.autograd.grad(compute_loss(module, *inputs), parameters, allow_unused=True)
    torch.testing.assert_close(CapturedLoss(module, compute_loss)._compute_gradients(inputs)[1], expected)
    assert all(after is before for after, before in zip(module.parameters(), parameters, strict=True))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_padded_layout_reads_nothing_from_the_device(variant):
    (module, compute_loss), inputs = build_module(variant), pad_inputs(variant, *build_batch(0))
    assert count_synchronizations(lambda: compute_loss(module.train(), *inputs).backward()) == 0


@pytest.mark.gpu
def test_a_replay_draws_its_dropout_from_the_seed():
    module, compute_loss = build_module("generator=lstm")
    compute = CapturedLoss(module.cuda().train(), compute_loss)
    inputs = [tensor.cuda() for tensor in pad_inputs("generator=lstm", *build_batch(0))]
    losses = []
    for seed in (1, 2, 1):
        torch.cuda.manual_seed(seed)
        losses.append(compute(*inputs).item())
    assert losses[0] == losses[2] != losses[1]
