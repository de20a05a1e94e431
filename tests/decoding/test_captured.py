"""A search in the static layout of a CUDA graph finds the captions of the ordinary search."""

import pytest
import torch

from captioner.decoding import base, beam, captured, sampling
from captioner.text.vocabulary import END
from tests.runs import build_tiny_model, list_options, make_random_batch
from tests.training.synchronization import count_synchronizations

GENERATORS = [name for name in list_options("generator") if name != "pretrained_lm"]
SEARCHES = {
    "beam": lambda: beam.BeamSearch(3, max_length=14, block_ngrams=2),
    "sample": lambda: sampling.Sampling(3, top_k=5, top_p=0.9, max_length=14),
    "grouped": lambda: sampling.Sampling(10, max_length=14),
}
pytestmark = [pytest.mark.parametrize("name", GENERATORS), pytest.mark.parametrize("kind", SEARCHES)]


def build_generator(name):
    generator = build_tiny_model(f"generator={name}").generator
    for parameter in generator.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return generator


def test_the_static_layout_finds_the_same_captions_without_synchronizing(name, kind, monkeypatch):
    generator, regions, search = build_generator(name), make_random_batch(6).regions, SEARCHES[kind]()
    expected = search(generator, regions, keep=2)

    @torch.no_grad()
    def run_static_search(search, loop, generator, keep, *inputs):
        segments = []
        assert count_synchronizations(lambda: segments.extend(loop(generator, keep, True, *inputs))) == 0
        return segments[-1][0]

    monkeypatch.setattr(base, "get_check_interval", lambda device: base.ACCELERATOR_CHECK_INTERVAL)
    for module in (beam, sampling):
        monkeypatch.setattr(module, "run_search", run_static_search)
    torch.testing.assert_close(search(generator, regions, keep=2), expected, atol=1e-4, rtol=1e-4)
    assert (expected.tokens == END).any()


@pytest.mark.gpu
def test_replays_use_the_current_inputs_and_weights(name, kind):
    on_cpu, on_gpu, search = build_generator(name), build_generator(name).cuda(), SEARCHES[kind]()
    for seed in range(4):
        regions = make_random_batch(6, seed=seed).regions
        expected, actual = search(on_cpu, regions, keep=2), search(on_gpu, regions.to("cuda"), keep=2)
        torch.testing.assert_close(actual, expected, check_device=False, atol=1e-3, rtol=1e-3)
        for parameter in (*on_cpu.parameters(), *on_gpu.parameters()):
            parameter.data *= 1.1
    assert [capture is not None for capture in captured._captures[on_gpu].values()] == [True]
