"""Decides whether a command resumes a saved run, and under which settings.

A run records the settings that it began with and what each of its commands overrode. A command resumes it if it asks
for the same settings, or if it differs from one of those commands only in what the built-in configs supply.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from enum import IntEnum
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from captioner.checkpoints.checkpoint import LAST, Checkpoint
from captioner.config.command import Command
from captioner.config.composition import RUN_CONFIG_FILE
from captioner.config.fields import Role
from captioner.config.option_files import get_section_name
from captioner.config.released import compose_released
from captioner.config.schema import TrainConfig
from captioner.decoding.lengths import AUTO
from captioner.errors import UserError
from captioner.registry import Spec, flatten_config
from captioner.storage.files import write_text
from captioner.training.run.identity import ABSENT, find_changed_keys, get_identity, is_identity_key

FORMAT = 1
RECORD = "commands.yaml"
LENGTH_KEYS = [key for key in TrainConfig.iterate_keys() if Role.LENGTH in TrainConfig.get_roles(key)]


@dataclass(frozen=True)
class Overrides:
    """What a command overrode, in a form that does not depend on the order or spelling of its arguments."""

    keys: list[str]
    groups: list[str]
    recipes: list[str]
    choices: dict[str, Any]  # every group's option, whoever chose it


class RunRequest:
    """A job's composed `config` with the `command` that produced it.

    `values` is `config` as a plain dictionary, plus the overridden keys that only a saved run can have. `settings` is
    the same by dotted key.
    """

    def __init__(self, config: TrainConfig, command: Command) -> None:
        self.command, self.config, self.values = command, config, config.to_dict()
        for key, value in command.unknown_values.items():
            *sections, name = key.split(".")
            reduce(lambda parent, section: parent.setdefault(section, {}), sections, self.values)[name] = value
        self.identity, self.settings = get_identity(self.values), dict(flatten_config(self.values))
        keys = [key for key in command.keys if is_identity_key(key) or key.partition(".")[0] in ("name", "data")]
        groups = [group for group in command.groups if _is_identity_group(group) or group == "data"]
        self.overrides = Overrides(sorted(keys), sorted(groups), command.recipes, command.choices)
        self.length_overrides = {key: self.settings.get(key) for key in LENGTH_KEYS if key in command.keys}

    @cached_property
    def released(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The config and the groups' options that the command gave before runs recorded their overrides."""
        return compose_released(self.command)


class Similarity(IntEnum):
    """How a command matches a run. If it matches several runs, it resumes the most similar."""

    SAME_SETTINGS = 1
    EQUIVALENT_OVERRIDES = 2
    SAME_OVERRIDES = 3


class RunMatch(NamedTuple):
    """A saved run that a command resumes if its data has the run's fingerprint."""

    similarity: Similarity
    config: dict[str, Any]  # under which it is resumed
    record: "SavedRun"  # with that command added


@dataclass(frozen=True)
class SavedRun:
    """The content of a run's `commands.yaml`."""

    config: dict[str, Any]  # as it was requested, before any `auto` was resolved
    commands: list[Overrides]
    length_overrides: dict[str, Any] | None  # those of the last command, if it was recorded
    predates_record: bool = False

    @classmethod
    def from_request(cls, request: RunRequest) -> Self:
        """Return the record of a new run."""
        return cls(request.values, [request.overrides], request.length_overrides)

    @classmethod
    def from_config(cls, config: Spec) -> Self:
        """Return the record of a run that has none, from the `config` in its checkpoint."""
        return cls(TrainConfig.upgrade_dict(config), [], None, "auto_min_count" not in config["vocabulary"])

    @classmethod
    def load(cls, directory: Path, avoid_checkpoint: bool = False) -> Self:
        """Read the record in `directory`, or make one from its last checkpoint if there is none.

        With `avoid_checkpoint` that is made from `config.yaml`, which is far smaller, but may have been edited.
        """
        path = directory / RECORD
        if not path.exists() and not (avoid_checkpoint and (path := directory / RUN_CONFIG_FILE).exists()):
            return cls.from_config(Checkpoint.load(directory / LAST).config)
        try:
            content = yaml.safe_load(path.read_bytes())
            if path.name != RECORD:
                return cls.from_config(content)
            if (version := content.pop("format_version")) > FORMAT:
                raise UserError(f"{path} has format {version}, and this captioner reads up to {FORMAT}. Upgrade it.")
            content["config"] = TrainConfig.from_saved(content["config"]).to_dict()
            return cls(**content | {"commands": [Overrides(**overrides) for overrides in content["commands"]]})
        except (AttributeError, KeyError, TypeError, OSError, yaml.YAMLError) as error:
            raise UserError(f"{path} is damaged ({type(error).__name__}). Restore it, or delete it.") from error

    def save(self, directory: Path) -> None:
        """Write the record in `directory`."""
        content = {"format_version": FORMAT, **asdict(self)}
        write_text(directory / RECORD, yaml.safe_dump(content, sort_keys=False, default_flow_style=None))

    def match(self, request: RunRequest, directory: Path, compare_names: bool) -> RunMatch | None:
        """Return how `request` would resume this run, which is in `directory`, or None if it is a different run.

        With `compare_names`, the `name` setting must agree too, as it selects the default run directory.
        """
        changed_keys = self.find_changed_keys(request, directory)
        if compare_names and self.config["name"] != request.config.name:
            changed_keys.append("name")
        overrides, length_overrides = request.overrides, self.length_overrides
        released_config, released_choices = (self.predates_record and request.released) or ({}, {})
        equivalent = [saved for saved in self.commands if _are_equivalent(saved, overrides, changed_keys)]
        data = request.values["data"]
        if equivalent:
            is_same = any((saved.keys, saved.groups) == (overrides.keys, overrides.groups) for saved in equivalent)
            similarity = Similarity.SAME_OVERRIDES if is_same else Similarity.EQUIVALENT_OVERRIDES
            data = self._merge_data(equivalent[0], request)
            chosen = {group: overrides.choices.get(group) for group in overrides.groups}
            overrides = replace(overrides, choices=equivalent[0].choices | chosen)
        elif released_config and self._has_settings(released_config, compare_names):
            similarity, data = Similarity.SAME_OVERRIDES, released_config["data"]
            overrides = replace(overrides, choices=released_choices)
        elif not changed_keys:
            similarity = Similarity.SAME_SETTINGS
        else:
            return None
        if length_overrides is None and released_config and _get_length(released_config) == _get_length(self.config):
            length_overrides = request.length_overrides
        config = self._merge_settings(request, data, keep_length=length_overrides == request.length_overrides)
        # A run directory's files never choose which code is imported.
        kinds = ((key, value) for key, value in flatten_config(config) if key.endswith(".kind") and "." in str(value))
        if any(request.settings.get(key) != kind for key, kind in kinds):
            return None
        commands = self.commands if overrides in self.commands else [*self.commands, overrides]
        recorded_config = config | {key: self.config[key] for key in ("name", "data")}
        record = SavedRun(recorded_config, commands, request.length_overrides, self.predates_record)
        return RunMatch(similarity, config, record)

    def find_changed_keys(self, request: RunRequest, directory: Path) -> list[str]:
        """Return the identity keys at which `request` differs. An `auto` equals the number that the run derived."""
        saved = get_identity(self.config)
        changed_keys = find_changed_keys(saved, request.identity)
        derived = [key for key in changed_keys if Role.DERIVED in TrainConfig.get_roles(key)]
        for key in derived:
            if saved.get(key) == AUTO:
                is_equal = _read_resolved_value(directory, key) == request.identity.get(key, ABSENT)
            elif self.predates_record:  # its limit was not derived, and is the default only at the released value
                released = dict(flatten_config(request.released[0])) if request.released else {}
                is_equal = request.identity.get(key) == AUTO and released.get(key) == saved.get(key)
            else:  # a checkpoint without its record does not tell whether its limit was derived
                is_equal = request.identity.get(key) == AUTO and not self.commands
            if is_equal:
                changed_keys.remove(key)
        return changed_keys

    def _has_settings(self, config: Spec, compare_names: bool) -> bool:
        is_renamed = compare_names and config["name"] != self.config["name"]
        return not is_renamed and not find_changed_keys(get_identity(self.config), get_identity(config))

    def _merge_data(self, saved: Overrides, request: RunRequest) -> dict[str, Any]:
        """Return the run's `data` section, with the current value of every key that either command overrode."""
        requested = request.values["data"]
        is_chosen = "data" in (*saved.groups, *request.overrides.groups)
        is_same_option = saved.choices.get("data") == request.overrides.choices.get("data")
        if is_chosen and not (is_same_option and requested["kind"] == self.config["data"]["kind"]):
            return requested
        names = {key.split(".")[1] for key in (*saved.keys, *request.overrides.keys) if key.startswith("data.")}
        kept = {name: value for name, value in self.config["data"].items() if name not in names}
        return kept | {name: value for name, value in requested.items() if name in names}

    def _merge_settings(self, request: RunRequest, data: Spec, keep_length: bool) -> dict[str, Any]:
        """Return the run's config with `data`, and with the settings of `request` that may change on resume."""
        config = deepcopy(self.config | {"data": dict(data)})
        replaced_roles = {Role.RUNTIME} if keep_length else {Role.RUNTIME, Role.LENGTH}
        for key in TrainConfig.iterate_keys():
            section, _, name = key.rpartition(".")
            if replaced_roles.isdisjoint(TrainConfig.get_roles(key) - TrainConfig.get_roles(section)):
                continue
            source, target = (_get_section(settings, section) for settings in (request.values, config))
            if source.get("kind") == target.get("kind"):  # a file of another kind of component is not this one's
                target.pop(name, None)
                target |= {name: source[name]} if name in source else {}
        return config


def _are_equivalent(saved: Overrides, current: Overrides, changed_keys: list[str]) -> bool:
    """Return whether nothing that either command overrode is among `changed_keys`, or selects another option."""
    groups = filter(_is_identity_group, {*saved.groups, *current.groups})
    prefixes = tuple(f"{key}." for key in (*saved.keys, *current.keys))
    return (
        saved.recipes == current.recipes
        and all(saved.choices.get(group) == current.choices.get(group) for group in groups)
        and not any(f"{key}.".startswith(prefixes) for key in changed_keys)
    )


def _is_identity_group(group: str) -> bool:
    return group != "trainer" and is_identity_key(get_section_name(group))


def _get_length(config: Spec) -> list[Any]:
    settings = dict(flatten_config(config))
    return [settings.get(key) for key in LENGTH_KEYS]


def _get_section(config: Mapping[str, Any], key: str) -> Any:
    for name in filter(None, key.split(".")):
        config = config.get(name) or {}
    return config


def _read_resolved_value(directory: Path, key: str) -> Any:
    path = directory / RUN_CONFIG_FILE
    return dict(flatten_config(yaml.safe_load(path.read_bytes()))).get(key) if path.exists() else None
