"""Reads the YAML files of config groups, to tell which file sets which key."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from captioner.registry import flatten_config

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the directory inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class OptionFile(NamedTuple):
    """One YAML file of a config group."""

    name: str  # relative to its config directory, without the suffix
    is_builtin: bool
    values: dict[str, Any]  # by dotted key in the composed config
    groups: list[str]  # those whose option its defaults list chooses, spelled as on the command line


def get_section_name(group: str) -> str:
    """Return the section that `group` fills: `describer` for `generator@describer`."""
    return group.rpartition("@")[2]


def read_option_files(group: str, option: str, directories: Sequence[Path]) -> Iterator[OptionFile]:
    """Yield the file of `group=option` and the files that it includes. `directories` starts with the built-in one."""
    return _read_files(f"{group.partition('@')[0]}/{option}", get_section_name(group), directories)


def _read_files(name: str, section: str, directories: Sequence[Path]) -> Iterator[OptionFile]:
    name = name.removesuffix(".yaml")
    directory = next((directory for directory in directories if (directory / f"{name}.yaml").is_file()), None)
    if directory is None:
        return
    text = (directory / f"{name}.yaml").read_text(encoding="utf-8")
    content: Any = OmegaConf.to_container(OmegaConf.create(text))
    header = re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE)
    prefix = f"{header[1] if header else section}.".removeprefix("_global_.")
    defaults = content.pop("defaults", [])
    groups = [key.split()[-1].lstrip("/") for entry in defaults if isinstance(entry, dict) for key in entry]
    yield OptionFile(name, directory == directories[0], dict(flatten_config(content, prefix)), groups)
    for entry in defaults:
        if isinstance(entry, str) and entry != "_self_":
            included = Path("/", name).parent / entry.partition("@")[0]
            yield from _read_files(included.as_posix().lstrip("/"), section, directories)


def list_options(directories: Sequence[Path]) -> dict[str, list[str]]:
    """Return the sorted names of each group's options."""
    options = defaultdict(set)
    for directory in directories:
        for path in directory.glob("*/*.yaml"):
            options[path.parent.name].add(path.stem)
    return {group: sorted(options[group]) for group in sorted(options)}
