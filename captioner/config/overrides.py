"""Rewrites command-line arguments into the overrides that Hydra must see."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from captioner.config.option_files import CONFIGS
from captioner.errors import UserError

SEARCH_PATH = "hydra.searchpath="


def prepare_overrides(arguments: Sequence[str], config_dir: str | None, is_sweep: bool = False) -> list[str]:
    """Return `arguments` as Hydra must see them, with the override that adds `config_dir` to the search path."""
    overrides = [override for argument in arguments for override in _rewrite_argument(argument, is_sweep)]
    if config_dir is None:
        return overrides
    directory = Path(config_dir).expanduser().absolute()
    if not directory.is_dir():
        raise UserError(f"There is no directory {directory}. Set --config-dir to the parent of experiment/ or data/.")
    return [*overrides, f"{SEARCH_PATH}[{_quote_text(f'file://{directory}')}]"]


def get_override_key(override: str) -> str:
    """Return the key or group of `override`, without its `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def format_text_override(key: str, text: str) -> str:
    """Return the override that sets `key` to exactly `text`."""
    return f"{key}={_quote_text(escape_interpolations(text))}"


def force_overrides(overrides: Sequence[str], keys: Collection[str]) -> list[str]:
    """Return `overrides`, with those of `keys` changed so that they add their key if the config lacks it."""
    return [f"++{override}" if override.partition("=")[0] in keys else override for override in overrides]


def add_cfg_value(argv: Sequence[str]) -> list[str]:
    """Return `argv` with a bare `--cfg` replaced by `--cfg=job`."""
    return [
        "--cfg=job" if argument in ("--cfg", "-c") and following not in ("job", "hydra", "all") else argument
        for argument, following in zip(argv, [*argv[1:], ""], strict=False)
    ]


def move_flags_last(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with the overrides first, because Hydra's parser rejects a flag between them."""
    overrides = [argument for argument in arguments if not argument.startswith("-") and set(argument) & set("=~")]
    flags = [argument for argument in arguments if argument not in overrides]
    if flags and not flags[0].startswith("-"):
        raise UserError(f"'{flags[0]}' is not an override. Write KEY=VALUE, as in data=flickr8k.")
    return [*overrides, *flags]


def escape_interpolations(value: Any) -> Any:
    """Return `value` with `${` escaped. A checkpoint's text is never an interpolation, which could read a secret."""
    if isinstance(value, Mapping):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _rewrite_argument(argument: str, is_sweep: bool) -> list[str]:
    prefixed_key, equals, value = argument.partition("=")
    key = prefixed_key.lstrip("+")
    if not equals:
        return [argument]
    if key.startswith("trainer."):  # users of Lightning templates write `+trainer.KEY`
        return [f"{key}={value}"]
    group_directory = CONFIGS / key.partition("@")[0]
    if key and value == "null" and group_directory.is_dir():  # Hydra rejects a null option
        return [f"{key}=none" if "@" not in key and (group_directory / "none.yaml").exists() else f"~{key}"]
    if key == "logger" and re.fullmatch(r"\[[\w\s,-]*\]", value):  # each in its own section, or their keys would merge
        return [f"+logger@logger.{name}={name}" for name in re.findall(r"[\w-]+", value)]
    if value in ("", "null") or value[0] == value[-1] in "'\"" or not _is_verbatim(key):
        return [argument]
    # Unquoted, Hydra would misread commas, brackets, `=`, accents and digits with underscores.
    paths = value.split(",") if is_sweep and key != "run_dir" and not Path(value).exists() else [value]
    return [f"{prefixed_key}=" + ",".join(map(_quote_text, paths))]


def _is_verbatim(key: str) -> bool:
    from captioner.config.fields import Role
    from captioner.config.schema import SCHEMAS

    return any(schema.get_roles(key) & {Role.PATH, Role.VERBATIM} for schema in SCHEMAS.values())


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
