"""The number of host synchronizations in training and decoding does not grow with every token."""

import pytest
import torch

from captioner.decoding import base
from captioner.decoding.beam import BeamSearch
from captioner.decoding.sampling import Sampling
from captioner.structures import Captions
from captioner.text.vocabulary import END
from tests.runs import build_tiny_model, decode_words, list_options, make_random_batch
from tests.training.synchronization import count_synchronizations

SEARCHES = [BeamSearch, Sampling]


@pytest.mark.parametrize(
    "override", [f"{group}={name}" for group in ("generator", "encoder", "alignment") for name in list_options(group)]
)
def test_longer_captions_add_no_synchronizations_to_training(override):
    model, (regions, (tokens, owner)) = build_tiny_model(override).train(), make_random_batch()

    def run_step(tokens):
        sentences = model.aligner.encode_sentences(tokens, decode_words(tokens))
        scores = model.aligner(model.aligner.encode_images(regions), sentences)
        (model.generator(regions, Captions(tokens, owner)).sum() + scores.sum()).backward()

    longer = torch.cat([tokens[:, :1].expand(-1, 8), tokens], dim=1)
    run_step(tokens)  # loads the pretrained weights
    assert 0 < count_synchronizations(run_step, longer) == count_synchronizations(run_step, tokens)


@pytest.mark.parametrize("search_class", SEARCHES)
def test_a_search_synchronizes_once_per_check_interval(search_class, monkeypatch):
    monkeypatch.setattr(base, "get_check_interval", lambda device: base.ACCELERATOR_CHECK_INTERVAL)
    generator, regions = build_tiny_model("generator=lstm").generator, make_random_batch().regions
    short_count, long_count = (
        count_synchronizations(search_class(3, min_length=n, max_length=n), generator, regions) for n in (6, 30)
    )
    assert long_count - short_count == 4


@pytest.mark.parametrize("search_class", SEARCHES)
@pytest.mark.parametrize("seed", range(3))
def test_a_longer_check_interval_gives_the_same_captions(search_class, seed, monkeypatch):
    generator = build_tiny_model("generator=lstm", seed=seed).generator
    regions = make_random_batch(9, seed=seed).regions
    generator.readout.bias.data[END] = seed
    expected = search_class(3)(generator, regions, keep=2)
    monkeypatch.setattr(base, "get_check_interval", lambda device: base.ACCELERATOR_CHECK_INTERVAL)
    torch.testing.assert_close(search_class(3)(generator, regions, keep=2), expected)
