"""The contract that every generator must satisfy."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from captioner.decoding.beam import BeamSearch
from captioner.decoding.sampling import Sampling
from captioner.errors import UserError
from captioner.generators.base import previous_tokens
from captioner.generators.ensemble import Ensemble
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import END, PAD, SPECIAL_TOKENS, START, UNKNOWN
from tests.runs import build_tiny_model, list_options, make_random_batch

VARIANTS = [f"generator={name}" for name in list_options("generator")]
VARIANTS += [
    "generator.image_every_step=false",
    "generator.start_word=w1",
    "generator=lstm generator.tie=false",
    "ensemble",
]
pytestmark = pytest.mark.parametrize("variant", VARIANTS)


def build_generator(variant, word_count=8, seed=0):
    if variant == "ensemble":
        return Ensemble([build_generator(f"generator={name}", word_count, seed) for name in ("gru", "transformer")])
    return build_tiny_model(*variant.split(), word_count=word_count, seed=seed).generator.requires_grad_()


def build_perturbed_generator(variant, word_count=8, seed=0):
    """Return a generator with noise added. Initial weights give nearly uniform probabilities, which hide errors."""
    generator = build_generator(variant, word_count, seed)
    for parameter in generator.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return generator


def compute_log_probability(generator, regions, tokens):
    captions = Captions(torch.tensor([tokens]), torch.tensor([0]))
    return -cross_entropy(generator(regions, captions), captions.tokens[0], reduction="sum").item()


def test_stepping_equals_teacher_forcing(variant):
    generator, (regions, captions) = build_perturbed_generator(variant), make_random_batch()
    state, steps = generator.start(regions.select(captions.owner)), []
    for tokens in previous_tokens(captions.tokens).T:
        logits, state = generator.step(tokens[:, None], state)
        steps.append(logits)
    torch.testing.assert_close(torch.cat(steps, 1)[captions.mask], generator(regions, captions), atol=1e-4, rtol=1e-4)


def test_padding_does_not_change_the_logits(variant):
    generator, (regions, captions) = build_perturbed_generator(variant), make_random_batch(region_count=5)
    expected = generator(Regions(*(tensor[:, :3] for tensor in regions)), captions)
    regions.mask[:, 3:] = False
    padded = generator(regions, captions._replace(tokens=pad(captions.tokens, (0, 3))))
    torch.testing.assert_close(padded, expected, atol=1e-4, rtol=1e-4)


def test_batched_search_equals_single(variant):
    generator, regions, search = (
        build_perturbed_generator(variant),
        make_random_batch(image_count=6).regions,
        BeamSearch(3, length_penalty=0.7, max_length=8),
    )
    batched = search(generator, regions)
    for row in range(6):
        torch.testing.assert_close(search(generator, regions.select([row])).tokens[0], batched.tokens[row])


def test_a_beam_of_one_is_greedy(variant):
    generator, regions = build_perturbed_generator(variant), make_random_batch().regions
    for row, actual in enumerate(BeamSearch(1, length_penalty=1.0, max_length=6)(generator, regions).tokens[:, 0]):
        state, tokens = generator.start(regions.select([row])), [START]
        while tokens[-1] != END:
            logits, state = generator.step(torch.tensor([tokens[-1:]]), state)
            logits[..., [PAD, START, UNKNOWN] + [END] * (len(tokens) == 1)] = -torch.inf
            tokens.append(logits.argmax().item() if len(tokens) <= 6 else END)
        assert actual[actual != PAD].tolist() == tokens[1:]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_wide_beam_equals_exhaustive_search(variant, penalty):
    generator, regions = build_perturbed_generator(variant, word_count=3), make_random_batch(image_count=2).regions
    words = range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 3)
    captions = [[*caption, END] for length in (1, 2, 3) for caption in itertools.product(words, repeat=length)]
    decoded = BeamSearch(len(captions), length_penalty=penalty, max_length=3)(generator, regions, keep=4)
    for row, actual in enumerate(decoded.tokens):
        totals = [compute_log_probability(generator, regions.select([row]), caption) for caption in captions]
        ranked = sorted(zip(totals, captions, strict=True), key=lambda pair: -pair[0] / len(pair[1]) ** penalty)[:4]
        assert [tokens[tokens != PAD].tolist() for tokens in actual] == [caption for _, caption in ranked]
        assert decoded.log_probability[row].tolist() == pytest.approx([total for total, _ in ranked], abs=1e-3)


def test_training_overfits_a_batch(variant):
    image_count = 1 if variant == "generator=lbl" else 4  # lbl ignores the image
    generator, (regions, captions) = build_generator(variant), make_random_batch(image_count, max_captions=1)
    optimizer = torch.optim.Adam(generator.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        cross_entropy(generator(regions, captions), captions.tokens[captions.mask]).backward()
        optimizer.step()
    actual = BeamSearch(2, length_penalty=0.0, max_length=8)(generator, regions).tokens[:, 0]
    assert torch.equal(actual[:, : captions.tokens.shape[1]], captions.tokens)


def test_the_state_dict_restores_the_logits(variant):
    generator, other, batch = (
        build_perturbed_generator(variant),
        build_perturbed_generator(variant, seed=1),
        make_random_batch(),
    )
    other.load_state_dict(generator.state_dict())
    assert torch.equal(other(*batch), generator(*batch))


def test_get_word_vectors_returns_a_matrix_or_raises(variant):
    if variant in ("ensemble", "generator=pretrained_lm"):
        with pytest.raises(UserError, match="no word embedding"):
            build_generator(variant).get_word_vectors()
    else:
        assert build_generator(variant).get_word_vectors().shape == (len(SPECIAL_TOKENS) + 8, 32)


def test_a_samples_log_probability_equals_teacher_forcing(variant):
    generator, regions = build_perturbed_generator(variant), make_random_batch(image_count=3).regions
    decoded = Sampling(4, temperature=1.5, max_length=6)(generator, regions, keep=4)
    for row in range(3):
        totals = [
            compute_log_probability(generator, regions.select([row]), tokens[tokens != PAD].tolist())
            for tokens in decoded.tokens[row]
        ]
        assert decoded.log_probability[row].tolist() == pytest.approx(totals, abs=1e-3)


def test_reads_boxes_is_true_only_if_boxes_change_the_logits(variant):
    generator, (regions, captions) = build_perturbed_generator(variant), make_random_batch()
    whole_image_logits = generator(regions.select_whole_image(regions.features.shape[-1]), captions)
    assert torch.allclose(whole_image_logits, generator(regions, captions), atol=1e-5) != generator.reads_boxes
