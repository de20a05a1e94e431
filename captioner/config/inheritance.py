"""Copies the model options of the `init_from` run into a new run's config."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from captioner.config.command import Command
from captioner.config.fields import Role
from captioner.config.option_files import get_section_name, list_options, read_option_files
from captioner.config.overrides import escape_interpolations
from captioner.config.schema import TrainConfig
from captioner.errors import UserError

_RECIPE_GROUPS = ("experiment", "stage")
_ALIGNER_SECTIONS = ("encoder", "alignment")


def read_source_config(path: Path) -> dict[str, Any] | None:
    """Return the config of the run, checkpoint or export at `path`, or None if it cannot be loaded.

    A run that has begun resumes without its source. A new run reports the error when it loads the source's weights.
    """
    from captioner.checkpoints.checkpoint import Checkpoint

    with suppress(UserError):
        source = Checkpoint.load(path)
        config = source.settings.to_dict()
        for section, options in source.extractor.items():  # an export's config has only the names of its files
            paths = (name for name in options if Role.PATH in TrainConfig.get_roles(f"{section}.{name}"))
            config[section] |= {name: options[name] for name in paths}
        return config
    return None


def inherit_model_options(config: dict[str, Any], source: Mapping[str, Any], command: Command) -> None:
    """Copy the model's options from `source` into `config`, whose interpolations are still unresolved.

    What `command`, its experiment or its stage sets is kept. `command.choices` notes the groups that are replaced.
    """
    recipes = [
        file
        for group in _RECIPE_GROUPS
        for file in read_option_files(group, command.choices.get(group) or "", command.config_directories)
    ]
    explicit_keys = command.keys.union(*(file.values for file in recipes))
    explicit_groups = {get_section_name(group): group for group in command.groups.union(*(f.groups for f in recipes))}
    source = escape_interpolations(source)
    if (source.get("vlm") or {}).get("kind") == "none":  # it has no trained weights, so any method can continue it
        source = {**source, "vlm": source["vlm"] | {"kind": (config.get("vlm") or {}).get("kind", "lora")}}
    # A component that the command configures stays enabled, even if the source has it disabled.
    configured = {*explicit_groups, *(key.partition(".")[0] for key in explicit_keys)}
    enabled = {name for name in configured & {"generator", *_ALIGNER_SECTIONS} if config[name]["kind"] != "none"}
    enabled |= set(_ALIGNER_SECTIONS if enabled.intersection(_ALIGNER_SECTIONS) else ())
    for key in TrainConfig.iterate_keys():
        section, _, name = key.partition(".")
        if Role.INHERITED not in TrainConfig.get_roles(key) or key in explicit_keys or not source.get(section):
            continue
        if Role.INHERITED not in TrainConfig.get_roles(section):
            config[section][name] = source[section][name]
        elif not name and not (section in enabled and source[section]["kind"] == "none"):
            _inherit_component(config, source, section, command, explicit_keys, explicit_groups.get(section))
    if "boltzmann" not in explicit_groups and "boltzmann" in source["objectives"]:  # its group adds its objective
        objective = source["objectives"]["boltzmann"] | config["objectives"].get("boltzmann", {})
        _require_builtin_kind("objectives.boltzmann", objective["kind"], config["objectives"].get("boltzmann", {}))
        config["objectives"]["boltzmann"] = objective | _pop_source_overrides(
            "objectives.boltzmann", objective, command
        )


def _inherit_component(
    config: dict[str, Any],
    source: Mapping[str, Any],
    section: str,
    command: Command,
    explicit_keys: set[str],
    explicit_group: str | None,
) -> None:
    """Replace `config[section]` by the source's, unless another kind is chosen. Explicit keys keep their values."""
    options, inherited = config.get(section) or {}, source[section]
    same_kind = options.get("kind") == inherited["kind"]
    if not same_kind and (explicit_group or f"{section}.kind" in explicit_keys):
        return
    _require_builtin_kind(section, inherited["kind"], options)
    # A recipe's option that the source's kind lacks was meant for another kind.
    kept_keys = {key for key in explicit_keys if same_kind or key in command.keys or key.partition(".")[2] in inherited}
    if explicit_group:
        kept_keys |= _find_distinguishing_keys(explicit_group, inherited["kind"], command)
    else:
        command.choices |= {group: "init_from" for group in command.choices if get_section_name(group) == section}
    config[section] = {
        **{name: value for name, value in inherited.items() if f"{section}.{name}" not in kept_keys},
        **{name: value for name, value in options.items() if f"{section}.{name}" in kept_keys},
    }
    config[section] |= _pop_source_overrides(section, inherited, command)


def _pop_source_overrides(section: str, inherited: Mapping[str, Any], command: Command) -> dict[str, Any]:
    """Remove from `command.unknown_values`, and return, the overrides of options that only the source's section has."""
    names = [name for name in inherited if f"{section}.{name}" in command.unknown_values]
    return {name: command.unknown_values.pop(f"{section}.{name}") for name in names}


def _find_distinguishing_keys(group: str, kind: str, command: Command) -> set[str]:
    """Return the keys that differ between the options of one `kind`, such as `alignment=max` and `alignment=mrf`."""
    directories = command.config_directories
    names = list_options(directories)[group.partition("@")[0]]
    options = [next(read_option_files(group, name, directories)).values for name in names]
    siblings = [values for values in options if values.get(f"{get_section_name(group)}.kind") == kind]
    return {
        key
        for values in siblings
        for key in values
        if any((key, values[key]) not in other.items() for other in siblings)
    }


def _require_builtin_kind(section: str, kind: str, options: Mapping[str, Any]) -> None:
    if "." in kind and options.get("kind") != kind:
        raise UserError(
            f"The {section} of the init_from run is '{kind}', which is code from outside captioner. "
            f"If you trust it, add the override ++{section}.kind={kind}."
        )
