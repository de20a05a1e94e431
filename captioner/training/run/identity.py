"""The settings that decide which model a run trains."""

from collections.abc import Iterable, Mapping
from typing import Any

from captioner.config.fields import Role
from captioner.config.schema import TrainConfig
from captioner.registry import ComponentSpec, as_dict, flatten_config

_OUTSIDE_IDENTITY = {Role.RUNTIME, Role.LENGTH, Role.FINGERPRINTED}
ABSENT = "absent"


def is_identity_key(key: str) -> bool:
    """Return whether the dotted `key` decides the model, and so cannot change when a run is resumed."""
    return not TrainConfig.get_roles(key) & _OUTSIDE_IDENTITY


def get_identity(config: ComponentSpec) -> dict[str, Any]:
    """Return the settings of `config` that decide the model, by dotted key, apart from the data.

    A key at its schema default is omitted, so that adding a key does not change an existing run's identity.
    """
    identity = {}
    for key, value in flatten_config(TrainConfig.upgrade_dict(as_dict(config))):
        fields = TrainConfig.get_fields(key)
        is_default = len(fields) == key.count(".") + 1 and value == fields[-1].default
        if is_identity_key(key) and not is_default:
            identity[key] = value
    return identity


def find_changed_keys(
    saved: Mapping[str, Any], requested: Mapping[str, Any], keys: Iterable[str] | None = None
) -> list[str]:
    """Return those of the dotted `keys`, by default all, whose values differ between two flattened configs."""
    return [
        key
        for key in sorted(saved.keys() | requested.keys() if keys is None else keys)
        if saved.get(key, ABSENT) != requested.get(key, ABSENT)
        or (Role.COUNT_OR_FRACTION in TrainConfig.get_roles(key) and _is_count(saved, key) != _is_count(requested, key))
    ]


def _is_count(settings: Mapping[str, Any], key: str) -> bool:
    return isinstance(settings.get(key), int) and settings[key] > 0
