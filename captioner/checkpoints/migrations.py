"""Upgrades the plain content of a checkpoint or an export to the current checkpoint format.

Format 2 renames layers and the samplers' state keys. An optimizer identifies a parameter by its index in
`model.parameters()`, so its state stays matched as long as each module registers its layers in the same order.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from captioner.registry import Spec

# Each table maps a layer's format 1 path within its component to its new attribute name. `*` stands for an index.
_MODEL_NAMES = {"machine": "boltzmann_machine", "aligner.score": "scorer"}
_READOUT = {"readout.fit": "width_projection", "readout.words": "output_embedding"}
_MEMORY = {"memory.place": "box_projection"}
_RECURRENT = {"read": "input_projection", "look": "image_projection", "recur": "recurrent_projection"}
_GENERATOR_NAMES = {
    "multimodal_rnn": _RECURRENT | {"write": "output_projection"},
    "lstm": _RECURRENT | _READOUT,
    "gru": _RECURRENT | _READOUT,
    "lbl": {"read": "context_projection", **_READOUT},
    "mlbl_b": {"read": "context_projection", "look": "image_projection", **_READOUT},
    "mlbl_f": {
        "read": "context_projection",
        "look": "image_projection",
        "gate": "gate_projection",
        "factor": "factor_projection",
        "words": "output_projection",
    },
    "updown": {
        "read": "input_projection",
        "look": "image_projection",
        "attend": "attention_lstm",
        "key": "key_projection",
        "query": "query_projection",
        "weigh": "score_projection",
        "speak": "language_lstm",
        **_MEMORY,
        **_READOUT,
    },
    "transformer": {
        "read": "input_projection",
        "look": "image_projection",
        "recall": "key_value_projections",
        "layers.*.before": "input_projections",
        "layers.*.after": "output_projections",
        **_MEMORY,
        **_READOUT,
    },
    "pretrained_lm": {
        "pretrained": "language_model",
        "queries": "prefix_queries",
        "translate": "prefix_projection",
        "offsets": "prefix_bias",
        **_MEMORY,
    },
}
_BIDIRECTIONAL = {"read": "input_projection", "write": "output_projection"}
_ENCODER_NAMES = {
    "brnn": _BIDIRECTIONAL | {"forwards": "forward_projection", "backwards": "backward_projection"},
    "gru": _BIDIRECTIONAL | {"skip": "skip_projection"},
    "lstm": _BIDIRECTIONAL | {"skip": "skip_projection"},
    "convolution": {"convolve": "convolution", "write": "output_projection"},
    "pretrained": {"commit": "revision", "whole": "sentence_adapter", "word": "word_adapter"},
}
# Every projection inherits these from RegionProjection.
_BASE_PROJECTION_NAMES = {"for_whole": "image_layer", "for_boxes": "box_layer"}
_PROJECTION_NAMES = {"convnet": {"for_whole.convolve": "convolution"}, "joint": {"machine": "boltzmann_machine"}}
_MACHINE = {"counts": "word_count_units", "stage": "training_stage"}
_BOLTZMANN_NAMES = {"dbm": _MACHINE, "dbn": _MACHINE}
_ADAPTIVE_STATE_KEYS = {"mean": "running_mean", "count": "update_count"}
_OPTIMIZER_STATE_KEYS = {
    "psgld": _ADAPTIVE_STATE_KEYS,
    "sgfs": _ADAPTIVE_STATE_KEYS | {"previous": "previous_gradient"},
}


def migrate_checkpoint(content: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return the plain checkpoint `content` of format `version` in the current format. Tensors are not copied.

    Layers are renamed by the `kind` of their component, so those of custom classes and pretrained networks are kept.
    """
    migrated = dict(content)
    if version >= 2:
        return migrated
    config = content["config"]
    layer_names = _collect_layer_names(config)
    migrated["state_dict"] = _rename_layers(content["state_dict"], layer_names)
    if snapshots := content.get("snapshots"):
        migrated["snapshots"] = snapshots | {"weights": _rename_layers(snapshots["weights"], layer_names, "generator.")}
    if training := content.get("training"):
        migrated["training"] = training | {
            "average": training["average"] and _rename_layers(training["average"], layer_names),
            "optimizers": [_rename_state_keys(state, config) for state in training["optimizers"]],
        }
    return migrated


def rename_inherited_layers(weights: Mapping[str, Any], expected_names: Collection[str]) -> dict[str, Any]:
    """Return `weights` with the new names of built-in layers that a custom class inherits or contains.

    A custom `kind` does not tell which layers those are, but `expected_names`, the keys of the built model's state
    dict, do. A name that the model has is never changed.
    """
    new_names = defaultdict(set)
    tables = (_GENERATOR_NAMES, _ENCODER_NAMES, _PROJECTION_NAMES, _BOLTZMANN_NAMES, {"": _BASE_PROJECTION_NAMES})
    for table in (table for tables_by_kind in tables for table in tables_by_kind.values()):
        for path, new_name in table.items():
            new_names[path.rpartition(".")[2]].add(new_name)
    missing_names = set(expected_names) - weights.keys()

    def find_name(name: str) -> str:
        choices = ({segment, *new_names[segment]} for segment in name.split("."))
        matches = missing_names.intersection(map(".".join, itertools.product(*choices)))
        return matches.pop() if len(matches) == 1 else name

    return {name if name in expected_names else find_name(name): value for name, value in weights.items()}


def rename_on_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Apply `rename_inherited_layers` to `state_dict` in place, as a `load_state_dict` pre-hook of `module`."""
    renamed = rename_inherited_layers(state_dict, module.state_dict(prefix=prefix).keys())
    state_dict.clear()
    state_dict.update(renamed)


def _collect_layer_names(config: Spec) -> dict[str, str]:
    """Return the new attribute name for each format 1 layer path in the model that `config` describes."""
    machine_names = _BOLTZMANN_NAMES.get(_get_kind(config, "boltzmann"), {})
    projection_names = _BASE_PROJECTION_NAMES | _PROJECTION_NAMES.get(_get_kind(config, "projection"), {})
    if _get_kind(config, "projection") == "joint":
        projection_names |= _add_prefix("machine", machine_names)
    names = _MODEL_NAMES | _add_prefix("machine", machine_names) | _add_prefix("aligner.projection", projection_names)
    names |= _add_prefix("aligner.encoder", _ENCODER_NAMES.get(_get_kind(config, "encoder"), {}))
    for group in ("generator", "describer"):
        names |= _add_prefix(group, _GENERATOR_NAMES.get(_get_kind(config, group), {}))
        if _get_kind(config, group) in _GENERATOR_NAMES:
            for attribute in ("projection", "memory.projection"):
                names |= _add_prefix(f"{group}.{attribute}", projection_names)
    return names


def _get_kind(config: Spec, group: str) -> str:
    return str((config.get(group) or {}).get("kind"))


def _add_prefix(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.{path}": new_name for path, new_name in names.items()}


def _rename_layers(weights: Mapping[str, Any], layer_names: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    """Return `weights` in the same order, under their new names. `prefix` is their module's path in the model."""

    def rename_layer(name: str) -> str:
        segments = name.split(".")
        patterns = ("*" if segment.isdigit() else segment for segment in segments)
        paths = itertools.accumulate(patterns, "{}.{}".format)
        return ".".join(layer_names.get(prefix + path, old) for path, old in zip(paths, segments, strict=True))

    return {rename_layer(name): value for name, value in weights.items()}


def _rename_state_keys(state_dict: Mapping[str, Any], config: Spec) -> dict[str, Any]:
    """Return an optimizer's `state_dict` with the new keys of each parameter's state, if it is a built-in sampler's."""
    keys: dict[str, str] = {}
    if all("prior_std" in group for group in state_dict["param_groups"]):  # only samplers have a prior
        for section in ("optimizer", "aligner_optimizer"):
            keys |= _OPTIMIZER_STATE_KEYS.get(_get_kind(config, section), {})
    state = {
        index: {keys.get(key, key): value for key, value in values.items()}
        for index, values in state_dict["state"].items()
    }
    return {**state_dict, "state": state}
