"""Composes a command as commit 8973b96 did, whose runs do not record their overrides.

`released_defaults.json` is that commit's `configs/`, by Hydra package and file name. It must never change.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from captioner.config.command import Command
from captioner.config.composition import compose_from_directory
from captioner.config.overrides import SEARCH_PATH, get_override_key
from captioner.config.schema import TrainConfig
from captioner.errors import UserError

# The options of these groups set only keys that a resumed run takes from the current command.
_RUNTIME_GROUPS = ("trainer", "logger", "callbacks", "hydra")


def compose_released(command: Command) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return the config and each group's option that `command` gave in that commit, or None if it was invalid there."""
    overrides = []
    for override in command.overrides:
        key = get_override_key(override)
        if key in command.groups or key.startswith("hydra"):
            if override.startswith(SEARCH_PATH) or not key.startswith(_RUNTIME_GROUPS):
                overrides.append(override)
        else:  # forced, as it may name a key that has been added since
            overrides.append(override if override.startswith("~") else f"++{override.lstrip('+')}")
    packages = json.loads(Path(__file__).with_name("released_defaults.json").read_bytes())
    with TemporaryDirectory() as directory:
        for package, files in packages.items():
            for name, content in files.items():
                path = Path(directory, f"{name}.yaml")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("# @package _global_\n" * (package == "global") + json.dumps(content))
        try:
            config, choices = compose_from_directory(Path(directory), overrides, command.working_directory)
        except UserError:
            return None
    return TrainConfig.upgrade_dict(config), choices
