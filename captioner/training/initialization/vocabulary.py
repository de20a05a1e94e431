"""The vocabulary and the caption length limit of a new run, for `captioner train` and `captioner check` alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config.schema import TrainConfig
from captioner.decoding.lengths import compute_length_limit, resolve_length_limits
from captioner.errors import UserError
from captioner.model.assembly import get_enabled_components
from captioner.registry import find_factory
from captioner.text.cased import CasedVocabulary
from captioner.text.vocabulary import SubwordVocabulary, Vocabulary, split_words
from captioner.training.initialization.inheritance import load_source_run
from captioner.vision.vlm_extractor import load_processor

# The data kinds on which published results use lowercase words without punctuation.
_LOWERCASE_DATA_KINDS = frozenset({"coco", "flickr8k", "flickr30k", "karpathy", "scenes"})
_MAX_TRUNCATED_FRACTION = 0.1  # of the training captions, above which `check` reports decode.max_length


def build_vocabulary(config: TrainConfig, captions: Sequence[str], source: Checkpoint | None) -> Vocabulary:
    """Return the vocabulary for the raw training `captions`.

    The tokens of `source`, the checkpoint that `init_from` names, keep their ids, and new ones follow them. A language
    model's tokenizer is never extended.
    """
    base, generator_class = source.vocabulary if source else None, _find_generator_class(config)
    if base is None and config.vlm is not None:
        base = load_processor(config.vlm).vocabulary
    if base is None and hasattr(generator_class, "load_vocabulary"):
        base = generator_class.load_vocabulary(**config.generator.to_dict())
    cased = config.vocabulary.cased
    if cased == "auto":
        has_own_data = config.data.kind not in _LOWERCASE_DATA_KINDS
        cased = (base is not None and base.cased) or (has_own_data and generator_class is not None)
    if isinstance(base, SubwordVocabulary):
        return base.with_casing(cased)
    if base is not None and source is None:
        return base
    if base is not None and base.cased and not cased:
        raise UserError(
            "The init_from run has tokens for capitals and punctuation, which cannot be removed; "
            "got vocabulary.cased=false. Omit that option, or start from a run that was trained with it."
        )
    options, words = config.vocabulary, map(split_words, captions)
    vocabulary = Vocabulary.from_captions(words, options.min_count, options.auto_min_count, base.words if base else ())
    return CasedVocabulary.from_texts(captions, vocabulary.words, base) if cased else vocabulary


def derive_length_limits(
    config: TrainConfig, vocabulary: Vocabulary, captions: Sequence[str], source: Checkpoint | None
) -> TrainConfig:
    """Return a copy of `config` in which each `max_length: auto` is an integer that fits the training `captions`.

    The limit is at least that of `source`, and at most what a language model has positions for. Raises `UserError` if a
    training caption or an explicit limit exceeds those positions.
    """
    lengths = _count_tokens(vocabulary, captions)
    source_limit = source.settings.decode.max_length if source else None
    limit = max(compute_length_limit(lengths), source_limit if type(source_limit) is int else 0)
    generator_class = _find_generator_class(config)
    capacity = None
    if hasattr(generator_class, "compute_max_length"):
        capacity = generator_class.compute_max_length(vocabulary, **config.generator.to_dict())
    if capacity is None:
        return resolve_length_limits(config, limit)
    resolved = resolve_length_limits(config, min(limit, capacity))
    required = {"the longest training caption": max(lengths)}
    self_critical = resolved.objectives.self_critical
    if self_critical is not None and self_critical.weight and isinstance(self_critical.max_length, int):
        required["objectives.self_critical.max_length"] = self_critical.max_length
    for name, token_count in required.items():
        if token_count > capacity:
            raise UserError(
                f"The language model has positions for {capacity} tokens after generator.prefix, but {name} is "
                f"{token_count} tokens. Shorten it, lower generator.prefix, or set generator.name to another model."
            )
    return resolved


def survey_vocabulary(
    config: TrainConfig, captions: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Any] | None, list[str]]:
    """Return the `vocabulary` entry of `captioner check`'s report, and notes for the user.

    `captions` holds each split's raw captions. The entry is None if training could not build a vocabulary, and then
    a note gives the error.
    """
    if "train" not in captions:
        return None, []
    try:
        source = load_source_run(config)
        vocabulary = build_vocabulary(config, captions["train"], source)
        limit = derive_length_limits(config, vocabulary, captions["train"], source).decode.max_length
    except UserError as error:
        return None, [str(error)]
    counts = {name: Counter(chain.from_iterable(map(split_words, texts))) for name, texts in captions.items()}
    known_words = {
        word for word in set().union(*counts.values()) if vocabulary.decode(vocabulary.encode([word])) == [word]
    }
    coverage = {
        name: sum(count for word, count in split_counts.items() if word in known_words) / split_counts.total()
        for name, split_counts in counts.items()
        if split_counts
    }
    lengths, notes = _count_tokens(vocabulary, captions["train"]), []
    truncated_fraction = sum(length > limit for length in lengths) / len(lengths) if isinstance(limit, int) else 0
    if truncated_fraction > _MAX_TRUNCATED_FRACTION:
        notes.append(
            f"{truncated_fraction:.0%} of the training captions have more than the {limit} tokens that "
            f"decode.max_length allows. Set decode.max_length={max(lengths)}, or leave it at auto."
        )
    return {"words": len(vocabulary.words), "coverage": coverage}, notes


def _find_generator_class(config: TrainConfig) -> Any:
    if "generator" not in get_enabled_components(config) or config.vlm is not None:
        return None
    return find_factory("generator", config.generator.kind, trust_code=True)


def _count_tokens(vocabulary: Vocabulary, captions: Sequence[str]) -> list[int]:
    """Return each caption's number of tokens, excluding the end token."""
    return [len(vocabulary.encode_text(caption)) - 1 for caption in captions]
