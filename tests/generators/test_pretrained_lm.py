"""`pretrained_lm` on tiny random models of several architectures, against transformers' own forward pass."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM

from captioner.config.composition import compose
from captioner.decoding.decoder import CaptionDecoder
from captioner.errors import UserError
from captioner.generators.base import Generator, State, previous_tokens
from captioner.generators.pretrained_lm import _PACKABLE_MODEL_TYPES
from captioner.model.assembly import build_model
from captioner.text.vocabulary import END, OUTPUT_HEAD_KEY, SPECIAL_TOKENS, SubwordVocabulary, split_words
from captioner.training.initialization.vocabulary import derive_length_limits
from tests.runs import TINY, WIDTHS, create_language_model, make_random_batch, run_failing_command

WORDS = [f"w{index}" for index in range(8)]
NO_RERANKING = {"kind": "none"}
COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
LLAMA = {**COMMON, "intermediate_size": 32, "num_key_value_heads": 1}
ARCHITECTURES = {
    "gpt2": {"initializer_range": 0.2},
    "gpt_neox": {**COMMON, "intermediate_size": 32},
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": {**LLAMA, "head_dim": 16},
    "granite": {**LLAMA, "logits_scaling": 8.0, "embedding_multiplier": 3.0},
    "cohere": {**LLAMA, "logit_scale": 0.25},
    "gemma2": {
        **LLAMA,
        **{"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    },
    "mistral": {**LLAMA, "sliding_window": 4},
    "gpt_neo": {
        **{"hidden_size": 32, "num_layers": 2, "num_heads": 2, "initializer_range": 0.2},
        **{"attention_types": [[["global", "local"], 1]], "window_size": 4},
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
}


def get_overrides(directory):
    return [*TINY, "generator=pretrained_lm", "~generator.hidden", f"generator.name={directory}", "alignment=none"]


def build_generator(directory, vocabulary=None):
    torch.manual_seed(0)
    config = compose("train", get_overrides(directory))
    generator = build_model(config, vocabulary or SubwordVocabulary.from_pretrained(directory), WIDTHS).generator
    generator.initialize_parameters(torch.ones(1))
    return generator.eval()


def test_every_packed_architecture_is_tested():
    assert ARCHITECTURES.keys() > _PACKABLE_MODEL_TYPES


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_teacher_forcing_and_stepping_equal_the_models_own_forward(model_type):
    directory = create_language_model(WORDS, model_type, **ARCHITECTURES[model_type])
    generator, (regions, captions) = build_generator(directory), make_random_batch()
    generator.validate_architecture()
    oracle = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager").eval()
    expected = []
    for tokens, prefix in zip(captions.tokens, generator._compute_prefix(regions)[captions.owner], strict=True):
        ids = torch.tensor([len(WORDS), *(tokens[tokens >= len(SPECIAL_TOKENS)] - len(SPECIAL_TOKENS))])
        inputs = torch.cat([prefix, oracle.get_input_embeddings()(ids)])[None]
        expected.append(oracle(inputs_embeds=inputs).logits[0, len(prefix) :])

    state, steps = generator.start(regions.select(captions.owner)), []
    for tokens in previous_tokens(captions.tokens).T:
        logits, state = generator.step(tokens[:, None], state)
        steps.append(logits)
    columns = [*range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + len(WORDS)), END]
    for actual in (generator(regions, captions), torch.cat(steps, 1)[captions.mask]):
        torch.testing.assert_close(actual[:, columns], torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_neo", "bloom"])
def test_the_prefix_gets_a_gradient_without_packing(model_type):
    generator = build_generator(create_language_model(WORDS, model_type, **ARCHITECTURES[model_type])).train()
    batch = make_random_batch()
    torch.nn.functional.cross_entropy(generator(*batch), batch.captions.tokens[batch.captions.mask]).backward()
    assert generator.prefix_bias.grad.abs().sum() > 0


def test_a_checkpoint_that_was_trained_on_unscaled_logits_keeps_them():
    directory, batch = create_language_model(WORDS, "granite", **ARCHITECTURES["granite"]), make_random_batch()
    vocabulary = SubwordVocabulary.from_pretrained(directory)
    del vocabulary.architecture[OUTPUT_HEAD_KEY]
    unscaled, scaled = build_generator(directory, vocabulary)(*batch), build_generator(directory)(*batch)
    torch.testing.assert_close(unscaled[:, END], 8 * scaled[:, END])


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [("mamba", {"hidden_size": 32, "num_hidden_layers": 1}), ("bert", {**COMMON, "intermediate_size": 32})],
)
def test_an_unsuitable_architecture_is_rejected_before_extraction(model_type, architecture, tmp_path, monkeypatch):
    overrides = get_overrides(create_language_model(WORDS, model_type, **architecture))
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    message = run_failing_command(
        "train", *overrides, f"run_dir={tmp_path / 'run'}", "data.train=10", "data.val=2", "data.test=2"
    )
    assert f"'{model_type}', which is not a causal transformer" in message
    assert not (tmp_path / "cache" / "features").exists()


def test_length_limits_respect_the_position_count():
    directory = create_language_model(WORDS, n_positions=24)  # 8 for the prefix, 1 for the start token, and 15 more
    config = compose("train", get_overrides(directory))
    config = config.replace(decode=config.decode.replace(max_length="auto"))
    vocabulary = SubwordVocabulary.from_pretrained(directory)
    resolved = derive_length_limits(config, vocabulary, ["w1 " * 15], None)
    assert resolved.decode.max_length == 15
    with pytest.raises(UserError, match="longest training caption is 16 tokens"):
        derive_length_limits(config, vocabulary, ["w1 " * 16], None)

    generator, decode = build_generator(directory), resolved.decode.replace(min_length=15)
    decoder = CaptionDecoder(decode, NO_RERANKING, generator, None, vocabulary, None)
    (caption,) = decoder.generate_captions(make_random_batch(image_count=1).regions)
    assert len(caption.split()) == 15
    with pytest.raises(UserError, match="at most 15"):
        CaptionDecoder(decode.replace(max_length=16), NO_RERANKING, generator, None, vocabulary, None)


class ConstantGenerator(Generator):
    """Returns the same `logits` [V] at every step."""

    def __init__(self, logits):
        super().__init__()
        self.logits = torch.nn.Parameter(logits)

    def start(self, regions):
        return State({}, {})

    def step(self, tokens, state):
        return self.logits.expand(*tokens.shape, -1).clone(), state


@pytest.mark.parametrize("search", [{"kind": "beam", "beam_size": 3}, {"kind": "sample", "samples": 3}])
@pytest.mark.parametrize(("min_length", "max_length"), [(1, 1), (1, 6), (3, 3), (3, 8)])
@pytest.mark.parametrize("seed", range(3))
def test_a_caption_has_min_length_words_whatever_its_tokens(search, min_length, max_length, seed):
    # White space, a line break, punctuation, half of a two-byte character, a suffix, and two words.
    pieces = ["\u0120", "\u010a", ".", "\u0120,", "\u00c3", "s", "\u0120dog", "\u0120cat", "<|end|>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    vocabulary = SubwordVocabulary(tokenizer.to_str(), {"eos_token_id": len(pieces) - 1})
    torch.manual_seed(seed)
    logits = torch.tensor([-1e4, -1e4, 9, -1e4, 8, 8, 8, 8, 8, 2, 0, 0, -1e4]) + torch.randn(len(vocabulary))
    decode = {**search, "min_length": min_length, "max_length": max_length}
    decoder = CaptionDecoder(decode, NO_RERANKING, ConstantGenerator(logits), None, vocabulary, None)
    for candidates in decoder.generate_candidates(make_random_batch().regions, 3):
        assert min(len(split_words(candidate.caption)) for candidate in candidates) >= min_length
        if max_length == 1:  # the constraint leaves the generator's log-probabilities as they are
            log_probabilities = logits.log_softmax(0)
            word_id = len(SPECIAL_TOKENS) + pieces.index(f"\u0120{candidates[0].caption}")
            expected = float(log_probabilities[word_id] + log_probabilities[END])
            assert candidates[0].log_probability == pytest.approx(expected, abs=1e-3)


def test_non_finite_logits_are_reported():
    vocabulary = SubwordVocabulary.from_pretrained(create_language_model(WORDS))
    generator = ConstantGenerator(torch.full((len(vocabulary),), torch.nan))
    decoder = CaptionDecoder({"kind": "beam"}, NO_RERANKING, generator, None, vocabulary, None)
    with pytest.raises(UserError, match="NaN or infinite"):
        decoder.generate_captions(make_random_batch().regions)
