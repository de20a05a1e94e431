import pytest
import torch
from PIL import Image

from captioner.errors import UserError
from captioner.text.vocabulary import Vocabulary
from captioner.vlm.loading import load_generator
from captioner.vlm.processing import MAX_PROMPT_LENGTH
from captioner.vlm.tuning import TuningOptions
from tests.vlm.oracle import IMAGES, compute_loss, make_inputs

FAMILIES = ["idefics3", "llava", "qwen2_vl", "gemma3", "paligemma", "blip", "git", "florence2"]


def list_special_ids(processor, ids):
    return [index for index in ids if processor.tokenizer.added_tokens_decoder.get(index) is not None]


@pytest.mark.parametrize("family", FAMILIES)
def test_special_token_spellings_stay_text(get_processor, family):
    processor = get_processor(family)
    spellings = [token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special]
    text = " ".join(["a dog <OD>", *spellings])
    ids, plain_ids = (processor.encode_prompt(prompt).tolist() for prompt in (text, "a dog"))
    assert list_special_ids(processor, ids) == list_special_ids(processor, plain_ids)
    assert text.lower().replace(" ", "") in processor.tokenizer.decode(ids).lower().replace(" ", "")
    assert not set(processor.vocabulary.encode_text(text)[:-1]) & set(processor.vocabulary.suppressed_ids)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "paligemma"])
def test_a_serialized_vocabulary_keeps_capitals_and_punctuation(get_processor, family):
    vocabulary, text = get_processor(family).vocabulary, "Zoë's dog, {Rex}, runs. He is 3!"
    restored = Vocabulary.from_serialized(vocabulary.to_serialized())
    assert restored.encode_text(text) == vocabulary.encode_text(text)
    assert restored.decode_text(restored.encode_text(text)) == text


@pytest.mark.parametrize(
    ("family", "options", "expected_count"),
    [
        ("idefics3", {}, 4),
        ("idefics3", {"resolution": 16}, 1),
        ("idefics3", {"resolution": 16, "tiles": 3}, 7),  # 3 by 2 tiles, and the whole image
        ("qwen2_vl", {}, 15),
        ("qwen2_vl", {"resolution": 16}, 2),
        ("florence2", {"resolution": 32}, 2),
        ("llava", {"resolution": 32}, 16),
    ],
)
def test_resolution_and_tiles_set_the_image_token_count(get_processor, family, options, expected_count):
    processor = get_processor(family, **options)
    assert processor.count_image_tokens(processor.process_image(IMAGES[0])) == expected_count
    generator = load_generator(processor, TuningOptions("none"))
    assert compute_loss(generator, make_inputs(generator)).isfinite()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"resolution": 24}),
        ("idefics3", {"resolution": 0}),
        ("idefics3", {"resolution": 64}),
        ("idefics3", {"tiles": 0}),
        ("idefics3", {"tiles": 7}),
        ("qwen2_vl", {"resolution": 80_000}),
        ("llava", {"resolution": 64}),
        ("blip", {"tiles": 2}),
    ],
)
def test_an_impossible_resolution_is_refused(get_processor, family, options):
    ((key, value),) = options.items()
    with pytest.raises(UserError, match=rf"vlm\.{key} must .* got {value}"):
        get_processor(family, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_image_shape_is_processed(get_processor, family):
    for size in [(1, 1), (3, 3), (900, 1), (1, 900)]:
        features = get_processor(family).process_image(Image.new("RGB", size, "red")).features
        assert features.isfinite().all()
        assert features.any()


def test_prompt_limits(get_processor):
    processor = get_processor("idefics3")
    assert torch.equal(processor.encode_prompt("a \ud800"), processor.encode_prompt("a ?"))
    with pytest.raises(UserError, match=f"got {MAX_PROMPT_LENGTH + 1}"):
        processor.encode_prompt("a" * (MAX_PROMPT_LENGTH + 1))
