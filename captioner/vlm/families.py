"""The conventions that differ between architectures, and that transformers does not expose."""

from typing import Any, NamedTuple

DEFAULT_PROMPT = "Write a short caption for this image."
# Text models that pass extra keyword arguments on to their attention function, and have only rotary positions.
_FAST_TEXT_MODEL_TYPES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "qwen2_vl_text", "qwen2_5_vl_text"}
)


class Family(NamedTuple):
    """The conventions of one `model_type`."""

    default_prompt: str = DEFAULT_PROMPT
    inserts_features: bool = False  # the image reaches the text model only as the embeddings of its placeholder tokens
    bidirectional_token_type: int | None = None  # prefix tokens with this `token_type_ids` value attend to each other
    caption_token_type: int = 0
    prompt_template: str = "{}"  # used if the processor has no chat template
    continues_prompt: bool = False  # a BERT decoder: the prompt is the caption's first words, and [SEP] ends it
    applies_logit_softcapping: bool = False


_FAMILIES = {
    "idefics3": Family(inserts_features=True),
    "smolvlm": Family(inserts_features=True),
    "llava": Family(inserts_features=True),
    "qwen2_vl": Family(inserts_features=True),
    "qwen2_5_vl": Family(inserts_features=True),
    "gemma3": Family(inserts_features=True, bidirectional_token_type=1),
    "paligemma": Family(
        "caption en",
        inserts_features=True,
        bidirectional_token_type=0,
        caption_token_type=1,
        prompt_template="<image>{}",
        applies_logit_softcapping=True,
    ),
    "blip": Family("", continues_prompt=True),
    "git": Family("", continues_prompt=True),
    "florence2": Family("<CAPTION>"),
}


def get_family(config: Any) -> Family | None:
    """Return the conventions of the transformers `config`, or None for an architecture that is not listed."""
    return _FAMILIES.get(config.model_type)


def supports_fast_path(config: Any) -> bool:
    """Return whether the architecture of the transformers `config` can run captions behind a shared prefix."""
    family, text_config = get_family(config), config.get_text_config()
    return (
        family is not None
        and family.inserts_features
        and text_config.model_type in _FAST_TEXT_MODEL_TYPES
        and not (config.model_type == "gemma3" and getattr(text_config, "use_bidirectional_attention", False))
    )
