"""Leaves the weights of a frozen `pretrained_lm` out of checkpoint files, and restores them from the base model.

The vocabulary names the base model for as long as the run's weights equal its own. A checkpoint without that entry
holds the weights.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from captioner.generators.pretrained_lm import BASE_MODEL_KEY, load_base_weights

_PREFIX = "generator.language_model."


def omit_frozen_weights(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain checkpoint `content` without the weights that its base model holds."""
    if _get_base_model(content) is None:
        return dict(content)
    return _map_state_dicts(content, lambda weights: {k: v for k, v in weights.items() if not k.startswith(_PREFIX)})


def restore_frozen_weights(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain checkpoint `content` with the weights that `omit_frozen_weights` removed."""
    if (base_model := _get_base_model(content)) is None:
        return dict(content)
    frozen = {_PREFIX + name: weight for name, weight in load_base_weights(**base_model).items()}
    return _map_state_dicts(content, lambda weights: frozen | weights)


def prepare_for_export(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` without the weights of a base model from the hub. Those of a local one stay in it."""
    base_model = _get_base_model(content)
    if base_model is None or not Path(base_model["name"]).is_absolute():
        return omit_frozen_weights(content)
    architecture = {key: value for key, value in content["vocabulary"]["architecture"].items() if key != BASE_MODEL_KEY}
    return {**content, "vocabulary": content["vocabulary"] | {"architecture": architecture}}


def _get_base_model(content: Mapping[str, Any]) -> dict[str, str] | None:
    vocabulary = content["vocabulary"]
    return vocabulary.get("architecture", {}).get(BASE_MODEL_KEY) if isinstance(vocabulary, dict) else None


def _map_state_dicts(content: Mapping[str, Any], function: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """Return `content` with `function` applied to its weights and to their moving average."""
    mapped = {**content, "state_dict": function(content["state_dict"])}
    if (training := content.get("training")) and training["average"]:
        mapped["training"] = training | {"average": function(training["average"])}
    return mapped
