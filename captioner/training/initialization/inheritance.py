"""Loads the checkpoint that `init_from` names, and copies its weights into a new model."""

from pathlib import Path

import torch
from torch import Tensor

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config.schema import NetworkConfig, TrainConfig
from captioner.errors import UserError, format_list
from captioner.generators.pretrained_lm import PretrainedLM, unpin_base_model
from captioner.model.assembly import build_model, get_enabled_components
from captioner.model.model import Model
from captioner.registry import flatten_config
from captioner.text.vocabulary import SPECIAL_TOKENS, SubwordVocabulary

# Options that change no tensor's shape, but under which the source's weights mean something else, or which its buffers
# would override, by component.
_FIXED_KEYS = {
    "boltzmann_machine": ("boltzmann.activity", "boltzmann.whitening", "boltzmann.spread"),
    "generator": ("generator.heads", "vlm.revision"),
    "describer": ("describer.heads",),
}


def load_source_run(config: TrainConfig) -> Checkpoint | None:
    """Return the checkpoint that `config.init_from` names, if any.

    Raises `UserError` if `config` has another backbone or language model, or an option under which the checkpoint's
    weights would load but compute another function.
    """
    if not config.init_from:
        return None
    source = Checkpoint.load(Path(config.init_from))
    source_config = source.settings
    expected, actual = (item.backbone.replace(revision=None, file=None) for item in (source_config, config))
    if expected != actual:
        name = expected.get_option("name", expected.kind)
        raise UserError(f"init_from names a run on the backbone {name}. Choose that backbone for this run.")
    common_components = get_enabled_components(config) & get_enabled_components(source_config)
    keys = [key for component in _FIXED_KEYS if component in common_components for key in _FIXED_KEYS[component]]
    if "generator" in common_components and _has_other_language_model(config.generator, source):
        keys.append("generator.name")
    if source_config.vlm is not None and source_config.vlm.kind != "none":
        keys += ["vlm.kind", "vlm.lora_rank", "vlm.lora_alpha", "vlm.train_vision"]
    saved, requested = dict(flatten_config(source_config)), dict(flatten_config(config))
    _reject_mismatches(
        [
            f"{key}: {saved.get(key)} there, {requested.get(key)} here"
            for key in keys
            if saved.get(key) != requested.get(key)
        ]
    )
    return source


def inherit_weights(model: Model, base: Checkpoint, source: Checkpoint) -> None:
    """Copy the weights of `source` into `model`, which was built from `base`.

    A component that both have must match, and one that only `model` has keeps its initialization. So do the entries
    of words that `base.vocabulary` adds, which are the last along every vocabulary dimension.
    """
    source.rename_inherited_layers(model)
    weights = model.state_dict()
    expected, actual = _get_shapes(weights), _get_shapes(source.state_dict)
    has_new_words = len(base.vocabulary) > len(source.vocabulary)
    if has_new_words:
        with torch.random.fork_rng(devices=[]):
            unextended = build_model(base.settings, source.vocabulary, base.widths, trust_code=True)
        expected |= _get_shapes(unextended.state_dict())
    common = {name.partition(".")[0] for name in expected} & {name.partition(".")[0] for name in actual}
    common -= {"backbone", "mean_features"}
    _reject_mismatches(
        [
            f"{name}: {actual.get(name, 'absent')} there, {expected.get(name, 'absent')} here"
            for name in sorted(expected.keys() | actual.keys())
            if expected.get(name) != actual.get(name)
            and (name in actual if name.startswith("backbone.") else not common or name.partition(".")[0] in common)
        ]
    )
    inherited = {name: value for name, value in source.state_dict.items() if expected.get(name) == actual[name]}
    targets = {name: weights[name][tuple(map(slice, value.shape))] for name, value in inherited.items()}
    for name, target in targets.items():
        target.copy_(inherited[name])
    _reject_mismatches(
        [
            f"{name}: a separate tensor there, tied or shared here"
            for name, target in targets.items()
            if not torch.equal(target, inherited[name].to(target))
        ]
    )
    if not has_new_words:
        return
    if model.boltzmann_machine is not None:
        frequencies = model.boltzmann_machine.word_count_units.frequencies
        frequencies.div_(frequencies.sum())
    caption_objective = base.settings.objectives.get_objectives().get("caption")
    if caption_objective is None or not caption_objective.weight:
        # Without cross-entropy training, a new word's frequency bias would make the generator emit it at random.
        for name, value in inherited.items():
            if name.startswith("generator.") and name.endswith("bias") and len(weights[name]) > len(value):
                weights[name][len(value) :] = value[len(SPECIAL_TOKENS) :].min()


def _has_other_language_model(generator: NetworkConfig, source: Checkpoint) -> bool:
    """Return whether `generator` names another model than `source` holds. A moved directory is the same model."""
    has_same_name = generator.name == source.settings.generator.name
    if generator.kind != "pretrained_lm" or not isinstance(source.vocabulary, SubwordVocabulary) or has_same_name:
        return False
    return not PretrainedLM.load_vocabulary(**generator.to_dict()).describes_same_model(
        unpin_base_model(source.vocabulary)
    )


def _get_shapes(weights: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in weights.items()}


def _reject_mismatches(mismatches: list[str]) -> None:
    if mismatches:
        raise UserError(
            f"init_from names another model:\n{format_list(mismatches, 8)}\n"
            "Remove the options that differ from that run's."
        )
