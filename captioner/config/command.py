"""Records which keys and groups the user overrode, as opposed to those that the built-in configs supplied."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from captioner.config.option_files import read_option_files
from captioner.errors import UserError
from captioner.registry import ComponentSpec, flatten_config, suggest_name


@dataclass
class Command:
    """The overrides of one job. What the user's own config files set counts as overridden."""

    overrides: list[str]
    working_directory: Path
    config_directories: list[Path]  # the built-in one first
    choices: dict[str, Any]  # every group's option, whoever chose it
    keys: set[str] = field(default_factory=set)  # the dotted keys that the user set or deleted
    groups: set[str] = field(default_factory=set)  # the groups whose option the user chose
    recipes: list[str] = field(default_factory=list)  # the built-in experiments and stages that the user's own extend
    swept: list[str] = field(default_factory=list)  # this job's overrides of the keys that a sweep varies
    # Overridden values of keys that the composed config lacks. They are valid only for a saved run that has the keys.
    unknown_values: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for override in OverridesParser.create().parse_overrides(self.overrides):
            key, value = override.get_key_element().lstrip("+~"), override.value()
            if key.startswith("hydra"):
                continue
            if isinstance(value, dict) and value:
                self.keys.update(dict(flatten_config(value, f"{key}.")))
            elif any((directory / override.key_or_group).is_dir() for directory in self.config_directories):
                self.groups.add(key)
            else:
                self.keys.add(key)
        for group, option in self.choices.items():
            # Only the user's own files can include one of the user's own.
            name = f"{group.partition('@')[0]}/{option}.yaml"
            if any((directory / name).is_file() for directory in self.config_directories[1:]):
                self._add_user_files(group, option)

    def _add_user_files(self, group: str, option: str) -> None:
        for file in read_option_files(group, option, self.config_directories):
            if not file.is_builtin:
                self.keys.update(file.values)
                self.groups.update(file.groups)
            elif group in ("experiment", "stage"):
                self.recipes.append(file.name)
            else:
                self.keys.update(file.values)

    def require_known_keys(self, config: ComponentSpec) -> None:
        """Raise `UserError` if an override names a key that `config` lacks."""
        for key, value in self.unknown_values.items():
            raise make_unknown_key_error(key, value, list(dict(flatten_config(config))))


def make_unknown_key_error(key: str, value: object, known_keys: Sequence[str]) -> UserError:
    """Return the error for the override `key=value`, which suggests the nearest of `known_keys`."""
    hint = suggest_name(key, known_keys) or " `captioner train --cfg` with your other options lists them."
    return UserError(f"There is no setting '{key}'; got {key}={value}.{hint}")
