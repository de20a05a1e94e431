"""Composes configs with Hydra, and returns them as validated, typed sections."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from captioner.config import option_files
from captioner.config.command import Command, make_unknown_key_error
from captioner.config.overrides import (
    SEARCH_PATH,
    add_cfg_value,
    escape_interpolations,
    force_overrides,
    get_override_key,
    move_flags_last,
    prepare_overrides,
)
from captioner.errors import UserError
from captioner.registry import ComponentSpec, as_dict, flatten_config
from captioner.runtime.console import exit_on_user_error
from captioner.runtime.signals import defer_signals

if TYPE_CHECKING:  # the schema imports pydantic, which would slow down `--help`
    from captioner.config.schema import EvaluateConfig, TrainConfig

_PlainConfig = dict[str, Any]
_Job = Callable[["TrainConfig", Command], Any]

SAVED_GROUPS = ("data", "decode", "rerank")
DEFAULT_RUNS_DIRECTORY, RUN_CONFIG_FILE = "runs", "config.yaml"
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException)
_HELP = """usage: captioner train|extract [OVERRIDE...] [--multirun] [--cfg] [--config-dir DIRECTORY]

`train` starts the run that the settings describe, or continues it. `extract` only fills the feature store.
For example: captioner train data=flickr8k data.root=PATH seed=1 trainer.max_epochs=20

Choose from each group with GROUP=OPTION:

{}

Change any setting with KEY=VALUE:

"""


def run_jobs(command_name: str, job: _Job, argv: Sequence[str]) -> None:
    """Call `job` with the config and the `Command` of each run that the command line `argv` asks for."""
    is_sweep = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(argv)
    parser = argparse.ArgumentParser(f"captioner {command_name}", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--help", "-h", action="store_true")
    flags, remaining = parser.parse_known_args(add_cfg_value(argv))
    arguments = move_flags_last(prepare_overrides(remaining, flags.config_dir, is_sweep))
    overrides = [argument for argument in arguments if not argument.startswith("-")]
    if flags.help or (flags.cfg == "job" and overrides == arguments):
        if flags.help:  # Hydra's own listing is slow
            user_directories = [Path(flags.config_dir).expanduser()] if flags.config_dir else []
            options = option_files.list_options([option_files.CONFIGS, *user_directories])
            print(_HELP.format("\n".join(f"{group}: {', '.join(names)}" for group, names in options.items())), end="")
        config, command = _compose_unresolved("train", overrides)
        command.require_known_keys(config)
        return print(OmegaConf.to_yaml(config), end="")

    def run_hydra(forced_keys: list[str]) -> None:
        sys.argv = [parser.prog, *force_overrides(arguments, forced_keys), *(["--cfg", flags.cfg] if flags.cfg else [])]
        task = partial(_run_job, job, arguments, forced_keys, Path.cwd())
        hydra.main(str(option_files.CONFIGS), "train", version_base="1.3")(lambda config: task(config))()

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises errors instead of printing them
    original_argv = sys.argv
    try:
        _retry_unknown_keys(run_hydra, overrides)
    finally:
        sys.argv = original_argv


@overload
def compose(
    name: Literal["train"], overrides: Sequence[str], saved: ComponentSpec | None = None, config_dir: str | None = None
) -> "TrainConfig": ...


@overload
def compose(
    name: Literal["evaluate"],
    overrides: Sequence[str],
    saved: ComponentSpec | None = None,
    config_dir: str | None = None,
) -> "EvaluateConfig": ...


def compose(
    name: Literal["train", "evaluate"],
    overrides: Sequence[str],
    saved: ComponentSpec | None = None,
    config_dir: str | None = None,
) -> "TrainConfig | EvaluateConfig":
    """Return the validated config `name`, which is "train" or "evaluate", with `overrides` applied.

    `saved` is a run's config, whose `SAVED_GROUPS` become the options named `saved`. `config_dir` is a directory of
    the user's own config files.
    """
    config, command = compose_command(name, overrides, saved, config_dir)
    command.require_known_keys(config)
    return config


@overload
def compose_command(
    name: Literal["train"], overrides: Sequence[str], saved: ComponentSpec | None = None, config_dir: str | None = None
) -> tuple["TrainConfig", Command]: ...


@overload
def compose_command(
    name: Literal["evaluate"],
    overrides: Sequence[str],
    saved: ComponentSpec | None = None,
    config_dir: str | None = None,
) -> tuple["EvaluateConfig", Command]: ...


def compose_command(
    name: Literal["train", "evaluate"],
    overrides: Sequence[str],
    saved: ComponentSpec | None = None,
    config_dir: str | None = None,
) -> tuple["TrainConfig | EvaluateConfig", Command]:
    """Return what `compose` does, with the `Command` that `train_run` needs to find a saved run."""
    if saved is not None:
        for group in SAVED_GROUPS:
            ConfigStore.instance().store("saved", escape_interpolations(as_dict(saved)[group]), group)
    config, command = _compose_unresolved(name, prepare_overrides(overrides, config_dir))
    return _validate_config(name, config, command), command


def compose_from_directory(
    directory: Path, overrides: Sequence[str], working_directory: Path
) -> tuple[_PlainConfig, _PlainConfig]:
    """Return the unvalidated training config, and each group's option, with `directory` as the built-in configs."""
    with _initialize_hydra(directory), _convert_errors():
        composed = hydra.compose("train", list(overrides), return_hydra_config=True)
        choices = _get_choices(_pop_hydra_section(composed))
        _drop_replaced_options(composed, overrides, directory)
        return _resolve_config("train", composed, working_directory), choices


def _compose_unresolved(name: str, overrides: Sequence[str]) -> tuple[_PlainConfig, Command]:
    def compose_once(forced_keys: list[str]) -> tuple[_PlainConfig, Command]:
        with _initialize_hydra(option_files.CONFIGS):
            composed = hydra.compose(name, force_overrides(overrides, forced_keys), return_hydra_config=True)
            return _apply_command(composed, _pop_hydra_section(composed), overrides, forced_keys, Path.cwd())

    return _retry_unknown_keys(compose_once, overrides, name)


def _run_job(
    job: _Job, arguments: Sequence[str], forced_keys: list[str], working_directory: Path, composed: DictConfig
) -> Any:
    hydra_config = HydraConfig.get()
    overrides = [
        override.removeprefix("++") if get_override_key(override) in forced_keys else override
        for override in (*hydra_config.overrides.task, *hydra_config.overrides.hydra)
    ]

    def call_job() -> Any:
        config, command = _apply_command(composed, hydra_config, overrides, forced_keys, working_directory)
        if hydra_config.mode != RunMode.RUN:
            sweeper_overrides = [f"{key}={value}" for key, value in (hydra_config.sweeper.get("params") or {}).items()]
            user_overrides = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
            parsed = OverridesParser.create().parse_overrides([*sweeper_overrides, *user_overrides])
            keys = {override.get_key_element() for override in parsed if override.is_sweep_override()}
            command.swept = [override for override in overrides if override.partition("=")[0] in keys]
        return job(_validate_config("train", config, command), command)

    with defer_signals():  # loading the init_from run imports torch, which takes seconds
        if hydra_config.mode != RunMode.RUN:
            return call_job()
        with exit_on_user_error():  # before Hydra adds a line of its own, which only a sweep needs
            return call_job()


def _apply_command(
    composed: DictConfig, hydra_config: Any, overrides: Sequence[str], forced_keys: list[str], working_directory: Path
) -> tuple[_PlainConfig, Command]:
    """Return the unresolved config, with the options of its `init_from` run, and the job's `Command`.

    `hydra_config` is Hydra's own section of the config. `forced_keys` are the overridden keys that `composed` lacked.
    """
    sources = [source for source in hydra_config.runtime.config_sources if source.provider not in ("hydra", "main")]
    directories = [option_files.CONFIGS, *(Path(source.path) for source in sources if source.schema == "file")]
    for source in sources:
        if source.schema == "pkg":
            with suppress(ImportError):
                directories.append(Path(str(files(source.path.replace("/", ".")).joinpath("_"))).parent)
    command = Command(list(overrides), working_directory, directories, _get_choices(hydra_config))
    _drop_replaced_options(composed, overrides, option_files.CONFIGS)
    config: Any = OmegaConf.to_container(composed)
    for key in forced_keys:
        command.unknown_values[key] = _pop_value(config, key)
    if config.get("init_from") not in (None, "???"):
        from captioner.config.inheritance import inherit_model_options, read_source_config

        if source := read_source_config(working_directory / Path(str(composed.init_from)).expanduser()):
            inherit_model_options(config, source, command)
    return config, command


def _pop_value(config: _PlainConfig, key: str) -> Any:
    """Remove and return the value of the dotted `key`, and remove the sections that held nothing else."""
    name, _, remainder = key.partition(".")
    if not remainder:
        return config.pop(name)
    value = _pop_value(config[name], remainder)
    if not config[name]:
        del config[name]
    return value


def _validate_config(name: str, unresolved: _PlainConfig, command: Command) -> Any:
    from captioner.config.schema import SCHEMAS

    with _convert_errors():
        config = _resolve_config(name, OmegaConf.create(unresolved), command.working_directory)
    if command.unknown_values and not _has_saved_run_with_keys(config, command):
        command.require_known_keys(config)
    return SCHEMAS[name].from_dict(config)


def _resolve_config(name: str, composed: DictConfig, working_directory: Path) -> _PlainConfig:
    """Return `composed` without interpolations, and with absolute paths, so that a run can be used from anywhere."""
    from captioner.config.fields import Role
    from captioner.config.schema import SCHEMAS

    config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    for key, value in list(flatten_config(config)):
        if value is not None and Role.PATH in SCHEMAS[name].get_roles(key) and key.count(".") < 2:
            section, _, option = key.rpartition(".")
            config.get(section, config)[option] = str(working_directory / Path(str(value)).expanduser())
    vlm = config.get("vlm")
    if isinstance(vlm, dict) and isinstance(model_name := vlm.get("name"), str):
        directory = working_directory / os.path.expanduser(model_name)  # noqa: PTH111 (pathlib's raises for "~typo")
        if model_name and os.path.isdir(directory):  # noqa: PTH112
            vlm["name"] = os.path.normpath(directory)
    trainer = config.get("trainer")
    if isinstance(trainer, dict) and isinstance(steps := trainer.get("fast_dev_run"), int) and steps > 0:
        trainer |= {"max_steps": int(steps), "limit_val_batches": 1}
    return config


def _has_saved_run_with_keys(config: _PlainConfig, command: Command) -> bool:
    """Return whether a run that this command might resume has the keys that the current defaults lack."""
    directory = Path(config.get("run_dir") or command.working_directory / DEFAULT_RUNS_DIRECTORY)
    for path in (directory / RUN_CONFIG_FILE, *directory.glob(f"*/{RUN_CONFIG_FILE}")):
        with suppress(OSError, ValueError, AttributeError, yaml.YAMLError):
            if command.unknown_values.keys() <= dict(flatten_config(yaml.safe_load(path.read_bytes()))).keys():
                return True
    return False


def _retry_unknown_keys[Result](
    attempt: Callable[[list[str]], Result], overrides: Sequence[str], name: str = "train"
) -> Result:
    """Call `attempt` with a growing list of keys to force, until Hydra accepts `overrides`.

    An option that the default component lacks may belong to the component of the `init_from` run or of a saved run.
    """
    forced_keys: list[str] = []
    values = {key: value for key, _, value in (override.partition("=") for override in overrides)}
    with _convert_errors():
        while True:
            try:
                return attempt(forced_keys)
            except HydraException as error:
                match = re.match(r"Could not override '([^']+)'", str(error))
                if match is None or match[1] not in values or match[1] in forced_keys:
                    raise
                if not _is_component_option(name, match[1]):
                    raise make_unknown_key_error(match[1], values[match[1]], _list_known_keys(name)) from error
                forced_keys.append(match[1])


def _is_component_option(name: str, key: str) -> bool:
    from captioner.config.schema import SCHEMAS

    section = key.rpartition(".")[0]
    return f"{section}.kind" in SCHEMAS[name].iterate_keys() or section == "objectives.boltzmann"


def _list_known_keys(name: str) -> list[str]:
    from captioner.config.schema import SCHEMAS

    primary_config = yaml.safe_load((option_files.CONFIGS / f"{name}.yaml").read_bytes())
    groups = option_files.list_options([option_files.CONFIGS])
    return [*SCHEMAS[name].iterate_keys(), *dict(flatten_config(primary_config)), *groups]


@contextmanager
def _initialize_hydra(directory: Path) -> Iterator[None]:
    """Compose from `directory` inside the block, even within a job that Hydra is running."""
    previous, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with hydra.initialize_config_dir(str(directory), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = previous


def _pop_hydra_section(composed: DictConfig) -> Any:
    with open_dict(composed):
        return composed.pop("hydra")


def _get_choices(hydra_config: Any) -> _PlainConfig:
    return {group: option for group, option in hydra_config.runtime.choices.items() if not group.startswith("hydra/")}


def _drop_replaced_options(config: DictConfig, overrides: Sequence[str], directory: Path) -> None:
    """Where the user replaces an experiment's choice of a component, undo the settings meant for that choice.

    Those are the options that the new choice lacks. Between two choices of one kind, such as beam and greedy, they are
    also the options that tell the two apart. The user's own overrides are kept.
    """
    for section in (get_override_key(override).rpartition("@")[2] for override in overrides if override[:1] == "~"):
        if section in ("describer", "aligner_optimizer"):  # the experiment's options for it would remain
            with open_dict(config):
                config.pop(section, None)
    values = {get_override_key(override): override.partition("=")[2] for override in overrides}
    groups = [key for key in values if "." not in key and OmegaConf.is_dict(config.get(key.rpartition("@")[2], None))]
    groups = [key for key in groups if not values[key].startswith(("{", "["))]  # these do not choose one option
    if not groups or values.get("experiment") in (None, "", "null"):
        return
    search_path = tuple(override for override in overrides if override.startswith(SEARCH_PATH))
    choices = _compose_experiment_choices(directory, values["experiment"], search_path)
    for key in groups:
        group, section = key.partition("@")[0], key.rpartition("@")[2]
        if choices.get(key) in (None, values[key]) or "kind" not in config[section]:
            continue
        old, new = (_compose_option(directory, group, option, search_path) for option in (choices[key], values[key]))
        for name in (name for name in old if f"{section}.{name}" not in values):
            with open_dict(config):
                if name not in new and name in config[section].keys():  # noqa: SIM118 (`in` skips ???)
                    del config[section][name]
                elif name in new and new.get("kind") == old.get("kind") and new[name] != old[name]:
                    config[section][name] = new[name]


@cache
def _compose_experiment_choices(directory: Path, experiment: str, search_path: tuple[str, ...]) -> _PlainConfig:
    """Return each group's option under `experiment`. Hydra is initialized with `directory`, which keys the cache."""
    return _get_choices(hydra.compose("train", [f"experiment={experiment}", *search_path], True).hydra)


@cache
def _compose_option(directory: Path, group: str, option: str, search_path: tuple[str, ...]) -> _PlainConfig:
    """Return the section that `group=option` gives. Hydra is initialized with `directory`, which keys the cache."""
    composed: Any = OmegaConf.to_container(hydra.compose(None, [f"+{group}={option}", *search_path]))
    return composed.get(group, {})


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise Hydra's and OmegaConf's errors as `UserError`."""
    try:
        yield
    except _CONFIG_ERRORS as error:
        raise UserError(_describe_error(error)) from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, MissingMandatoryValue):
        hints = {"data.root": ", the directory of the data's images", "data.file": ", the table of images and captions"}
        return f"{error.full_key} has no value. Set {error.full_key}=...{hints.get(str(error.full_key), '')}"
    if isinstance(error, MissingConfigException) and error.options:
        options = ", ".join(option for option in error.options if option != "saved")
        return f"There is no option {error.missing_cfg_file}. Choose from: {options}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override '{error.override}'. Write KEY=VALUE, and quote an unusual value."
    return str(error).strip().partition("\nConfig search path")[0].strip()
