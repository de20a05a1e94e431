import copy

import pytest
import torch
from torch import nn

from captioner.decoding.beam import BeamSearch
from captioner.errors import UserError
from captioner.text.vocabulary import SPECIAL_TOKENS, START
from captioner.vlm.inputs import VlmInputs
from captioner.vlm.loading import load_generator
from captioner.vlm.plain_path import PlainGenerator
from captioner.vlm.tuning import TuningOptions
from captioner.vlm.weights import is_tower_name
from tests.vlm.oracle import IMAGES, compute_loss, make_captions, make_inputs, perturb_weights

LORA = TuningOptions(lora_rank=2)
FAMILIES = ["idefics3", "qwen2_vl", "gemma3", "blip", "git", "florence2"]


def compute_gradients(generator, inputs):
    torch.manual_seed(0)
    loss = compute_loss(generator, inputs)
    loss.backward()
    return loss, {name: weight.grad for name, weight in generator.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_state_dict_holds_exactly_the_trained_weights(get_processor, family, method):
    parent, other = (
        nn.ModuleDict({"generator": load_generator(get_processor(family), LORA._replace(method=method))})
        for _ in range(2)
    )
    state, inputs = perturb_weights(parent).state_dict(), make_inputs(parent.generator)
    assert set(state) == {name for name, weight in parent.named_parameters() if weight.requires_grad}
    assert not any(map(is_tower_name, state))
    assert all(("lora_" in name) == (method == "lora") for name in state)
    other.eval().load_state_dict(state)
    loss, gradients = compute_gradients(other.generator, inputs)
    assert loss == compute_loss(parent.generator, inputs)
    assert all(gradient is not None for gradient in gradients.values())  # as DDP requires
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict(dict(list(state.items())[1:]))


@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_recomputes_layers_and_keeps_the_gradients(get_processor, family):
    results, call_counts = [], []
    for enabled in (False, True):
        torch.manual_seed(0)
        tuning = LORA._replace(lora_dropout=0.1, train_vision=family == "idefics3")
        generator = perturb_weights(load_generator(get_processor(family), tuning, activation_checkpointing=enabled))
        calls = []
        next(generator.list_layers()[-1].children()).register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        results.append(compute_gradients(generator.train(), make_inputs(generator)))
        call_counts.append(len(calls))
    torch.testing.assert_close(*results)
    assert call_counts[1] == call_counts[0] + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_frozen_weights_train_single_precision_adapters(get_processor, family):
    losses = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        generator = perturb_weights(load_generator(get_processor(family), LORA, dtype=dtype))
        inputs = make_inputs(generator)
        loss, gradients = compute_gradients(generator, inputs)
        assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
        assert BeamSearch(2, max_length=3)(generator, inputs).score.isfinite().all()
        losses.append(loss.item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize("family", ["idefics3", "blip"])
def test_a_copy_that_shares_frozen_weights_is_independent(get_processor, family):
    generator = load_generator(get_processor(family), LORA).eval()
    frozen = {id(weight): weight for weight in generator.parameters() if not weight.requires_grad}
    inputs, duplicate = make_inputs(generator), copy.deepcopy(generator, frozen)
    expected = compute_loss(generator, inputs)
    assert compute_loss(perturb_weights(duplicate), inputs) != expected == compute_loss(generator, inputs)
    duplicate.load_state_dict(generator.state_dict())
    assert compute_loss(duplicate, inputs) == expected


def test_the_fast_path_computes_each_prefix_once_and_only_caption_logits(get_processor):
    generator, row_counts = load_generator(get_processor("idefics3"), LORA), []
    for module in (generator.list_layers()[0], generator.model.lm_head):
        module.register_forward_pre_hook(lambda _, arguments: row_counts.append(arguments[0].shape[-2]))
    inputs = make_inputs(generator, IMAGES[:1], [None])
    generator(inputs, make_captions(generator.vocabulary, [(0, "a red dog"), (0, "a red cat"), (0, "the dog")]))
    processor = generator.processor
    prefix_length = processor.build_model_inputs(processor.process_image(IMAGES[0]), inputs.prompt[0])[
        "input_ids"
    ].numel()
    assert row_counts == [prefix_length + 6, 4 + 4 + 3]  # the first two captions share two tokens


def test_a_caption_longer_than_the_cache_growth_keeps_its_logits(get_processor):
    generator = perturb_weights(load_generator(get_processor("gemma3"), LORA))
    inputs, captions = make_inputs(generator, IMAGES[:1], [None]), make_captions(generator.vocabulary, [(0, "xy" * 20)])
    with torch.no_grad():
        state, actual = generator.start(inputs), []
        for token in [START, *captions.tokens[0, :-1].tolist()]:
            logits, state = generator.step(torch.full((1, 2), token), state)
            actual.append(logits[0, 1])
        torch.testing.assert_close(torch.stack(actual), generator(inputs, captions), atol=1e-4, rtol=1e-4)


def test_the_unknown_token_can_be_a_target_but_is_never_decoded(get_processor):
    generator = load_generator(get_processor("git"), LORA).eval()
    inputs, captions = make_inputs(generator, IMAGES[:1], [None]), make_captions(generator.vocabulary, [(0, "☃")])
    unknown_id = generator.processor.tokenizer.unk_token_id + len(SPECIAL_TOKENS)
    assert captions.tokens[0, 0] == unknown_id
    assert generator(inputs, captions)[0].softmax(-1)[unknown_id] > 0
    logits, _ = generator.step(torch.tensor([[START]]), generator.start(inputs))
    assert logits[0, 0].softmax(-1)[unknown_id] == 0


def test_an_unlisted_model_with_a_wrong_cache_decodes_without_it(get_processor, monkeypatch):
    step_with_cache = PlainGenerator._step_with_cache
    monkeypatch.setattr(
        PlainGenerator, "_step_with_cache", lambda self, tokens, state: step_with_cache(self, tokens + 1, state)
    )
    assert not load_generator(get_processor("qwen3_vl"), LORA).uses_cache


@pytest.mark.parametrize("family", ["llava", "blip", "florence2"])
def test_a_prompt_past_the_position_limit_is_refused(get_processor, family):
    generator = load_generator(get_processor(family), LORA)
    with pytest.raises(UserError, match="reads at most"):
        generator.start(make_inputs(generator, IMAGES[:1], ["a " * 2100]))


@pytest.mark.parametrize("options", [{"method": "qlora"}, {"lora_rank": 0}, {"lora_alpha": 0}, {"lora_dropout": 1}])
def test_invalid_tuning_options_are_refused(get_processor, options):
    with pytest.raises(UserError, match="got"):
        load_generator(get_processor("idefics3"), TuningOptions(**options))


def test_splitting_and_concatenating_a_batch_restores_it(get_processor):
    inputs = make_inputs(load_generator(get_processor("qwen2_vl"), LORA))
    assert len(inputs.mask.sum(1).unique()) > 1
    torch.testing.assert_close(VlmInputs.concatenate(inputs.split(2)), inputs, atol=0, rtol=0)
