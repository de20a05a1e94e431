"""Both paths against transformers' own `forward` and `generate`."""

import pytest
import torch

from captioner.decoding.beam import BeamSearch
from captioner.decoding.sampling import Sampling
from captioner.structures import Captions
from captioner.vlm.fast_path import SharedPrefixGenerator
from captioner.vlm.loading import load_generator, reads_features
from captioner.vlm.tuning import TuningOptions
from tests.vlm.oracle import (
    IMAGES,
    PROMPTS,
    compute_loss,
    compute_reference_loss,
    generate_reference_ids,
    load_reference_model,
    make_inputs,
    perturb_weights,
    strip_tokens,
)
from tests.vlm.tiny_models import FAMILIES

PLAIN_FAMILIES = ("qwen3_vl", "blip", "git", "florence2")
MAIN_FAMILIES = ("idefics3", "llava", "qwen2_vl", "gemma3", "paligemma")
PATHS = [*((family, True) for family in FAMILIES), *((family, False) for family in MAIN_FAMILIES)]
LORA = TuningOptions(lora_rank=2, lora_alpha=4)


def load_perturbed(get_processor, family, tuning=LORA, **options):
    processor = get_processor(family, **({"tiles": 2} if family == "idefics3" else {}))
    return perturb_weights(load_generator(processor, tuning, **options))


def assert_same_loss_and_gradients(generator):
    model = load_reference_model(generator)
    expected = compute_reference_loss(model, generator.processor.processor)
    actual = compute_loss(generator, make_inputs(generator))
    tolerance = 3e-3 if generator.reads_features else 1e-4  # stored features are in half precision
    assert actual.item() == pytest.approx(expected.item(), abs=tolerance / 10)
    (actual + expected).backward()
    expected_gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    scale = max(gradient.abs().max() for gradient in expected_gradients.values())
    assert scale > 0
    actual_gradients = {
        name: weight.grad for name, weight in generator.model.named_parameters() if weight.grad is not None
    }
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=tolerance * scale, rtol=0)


@pytest.mark.parametrize(("family", "fast_path"), PATHS)
def test_lora_loss_and_gradients_equal_those_of_transformers(get_processor, family, fast_path):
    generator = load_perturbed(get_processor, family, fast_path=fast_path)
    is_fast = fast_path and family not in PLAIN_FAMILIES
    assert isinstance(generator, SharedPrefixGenerator) == generator.reads_features == is_fast
    assert reads_features(generator.processor, LORA, fast_path) == is_fast
    assert_same_loss_and_gradients(generator)


@pytest.mark.parametrize("family", MAIN_FAMILIES + PLAIN_FAMILIES)
def test_full_fine_tuning_with_the_tower_has_the_gradients_of_transformers(get_processor, family):
    assert_same_loss_and_gradients(load_perturbed(get_processor, family, TuningOptions("full", train_vision=True)))


@pytest.mark.parametrize(("family", "fast_path"), PATHS)
def test_greedy_captions_equal_those_of_generate(get_processor, family, fast_path):
    generator = load_perturbed(get_processor, family, fast_path=fast_path)
    model = load_reference_model(generator)
    expected = [generate_reference_ids(model, generator, *example, 8) for example in zip(IMAGES, PROMPTS, strict=True)]
    generator.merge_adapter()
    decoded = BeamSearch(1, max_length=8)(generator, make_inputs(generator))
    assert [strip_tokens(tokens) for tokens in decoded.tokens[:, 0]] == expected
    assert getattr(generator, "uses_cache", True)


@pytest.mark.parametrize("search", [BeamSearch(3, max_length=6), Sampling(3, max_length=6), Sampling(9, max_length=4)])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "gemma3", "paligemma2", "uncached", *PLAIN_FAMILIES])
def test_a_search_reports_teacher_forced_log_probabilities(get_processor, family, search):
    generator = load_perturbed(get_processor, "git" if family == "uncached" else family)
    generator.uses_cache = family != "uncached"
    end_id = generator.vocabulary.eos_token_id

    def favor_end_token(_, __, logits):  # so that captions end, and images leave the batch, at different steps
        return logits.index_add(-1, torch.tensor([end_id]), torch.full_like(logits[..., :1], 3.0))

    (
        generator.model.text_decoder if family == "blip" else generator.model
    ).get_output_embeddings().register_forward_hook(favor_end_token)
    inputs = make_inputs(generator)
    decoded = search(generator, inputs, keep=3)
    captions = Captions(decoded.tokens.flatten(0, 1), torch.arange(len(IMAGES)).repeat_interleave(3))
    losses = torch.nn.functional.cross_entropy(
        generator(inputs, captions), captions.tokens[captions.mask], reduction="none"
    )
    expected = torch.zeros(len(captions.owner)).index_add(0, captions.get_token_indices()[0], -losses)
    torch.testing.assert_close(decoded.log_probability.flatten(), expected, atol=1e-3, rtol=0)
