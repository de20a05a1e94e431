"""Resolves `max_length: auto` to a number of tokens, from the training captions or from an earlier run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from captioner.registry import ComponentSpec, as_dict

if TYPE_CHECKING:
    from captioner.config.schema import DecodeConfig, EvaluateConfig, SelfCriticalConfig, TrainConfig

AUTO = "auto"
SHORTEST_AUTO_LIMIT = 20  # tokens
_REGION_PERCENTAGE = 40  # a phrase's limit, relative to a caption's
_OUTLIER_FACTOR, _OUTLIER_MIN_CAPTION_COUNT = 2, 10


def compute_length_limit(lengths: Sequence[int]) -> int:
    """Return the token limit that fits 99% of the captions with these `lengths`, and is at least 20.

    Under 100 captions that percentile is the maximum, so there the longest caption is ignored if it is an outlier:
    more than twice the limit that the others need.
    """
    descending = [max(length, SHORTEST_AUTO_LIMIT) for length in sorted(lengths, reverse=True)]
    has_outlier = len(descending) >= _OUTLIER_MIN_CAPTION_COUNT and descending[0] > _OUTLIER_FACTOR * descending[1]
    return descending[max(len(descending) // 100, has_outlier)]


def resolve_length_limits(config: "TrainConfig", caption_limit: int) -> "TrainConfig":
    """Return a copy of `config` in which each `max_length: auto` follows from `caption_limit`."""
    region_limit = caption_limit * _REGION_PERCENTAGE // 100
    limits = {"decode": caption_limit, "region_decode": region_limit, "self_critical": caption_limit}
    return _replace_auto_limits(config, limits)


def inherit_length_limits[Config: ("TrainConfig", "EvaluateConfig")](
    config: Config, run_config: "TrainConfig"
) -> Config:
    """Return a copy of `config` in which each automatic `max_length` is that of `run_config`, a checkpoint's config."""
    limits = {name: section.max_length for name, section in _get_sections(run_config).items()}
    return _replace_auto_limits(config, limits)


def inherit_length_limit(decode: ComponentSpec, run_decode: "DecodeConfig") -> dict[str, Any]:
    """Return the options of the section `decode`, in which an automatic `max_length` is that of `run_decode`."""
    return _replace_auto_limit(decode, run_decode.max_length)


def _get_sections(config: "TrainConfig | EvaluateConfig") -> "dict[str, DecodeConfig | SelfCriticalConfig]":
    """Return the sections of `config` that can have a `max_length`, by name. An evaluation has only `decode`."""
    objectives = getattr(config, "objectives", None)
    sections = {
        "decode": config.decode,
        "region_decode": getattr(config, "region_decode", None),
        "self_critical": None if objectives is None else objectives.self_critical,
    }
    return {name: section for name, section in sections.items() if section is not None}


def _replace_auto_limits[Config: ("TrainConfig", "EvaluateConfig")](
    config: Config, limits: Mapping[str, object]
) -> Config:
    changes: dict[str, Any] = {
        name: _replace_auto_limit(section, limits.get(name)) for name, section in _get_sections(config).items()
    }
    if hasattr(config, "objectives") and "self_critical" in changes:
        changes["objectives"] = config.objectives.replace(self_critical=changes.pop("self_critical"))
    return config.replace(**changes)


def _replace_auto_limit(section: ComponentSpec, limit: object) -> dict[str, Any]:
    """Return the options of `section`, with an automatic `max_length` set to `limit`, or to `min_length` if larger."""
    options = as_dict(section)
    # A user's own class, whose kind is an import path, might not accept a max_length that its config omits.
    default = None if "." in str(options.get("kind")) else AUTO
    if options.get("max_length", default) != AUTO:
        return options
    max_length, min_length = limit if type(limit) is int else SHORTEST_AUTO_LIMIT, options.get("min_length")
    # A min_length of the wrong type is reported when the search is built.
    return options | {"max_length": max(max_length, min_length) if type(min_length) is int else max_length}
