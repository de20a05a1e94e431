"""Locates and locks the directory of a run, and records its config and environment."""

import logging
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

import yaml

from captioner.checkpoints.checkpoint import BEST, LAST, Checkpoint
from captioner.config.composition import DEFAULT_RUNS_DIRECTORY, RUN_CONFIG_FILE
from captioner.config.fields import Role
from captioner.config.overrides import get_override_key
from captioner.config.schema import TrainConfig
from captioner.decoding.lengths import inherit_length_limits
from captioner.errors import UserError, format_list
from captioner.registry import Spec, flatten_config
from captioner.runtime.distributed import DistributedContext
from captioner.storage.digests import compute_digest
from captioner.storage.files import remove_partial_files, write_text
from captioner.storage.json_files import read_json, write_json
from captioner.storage.locks import try_lock
from captioner.training.run.identity import ABSENT, find_changed_keys, get_identity
from captioner.training.run.logs import METRICS, SAMPLES, TENSORBOARD
from captioner.training.run.saved_run import LENGTH_KEYS, RECORD, RunMatch, RunRequest, SavedRun
from captioner.training.run.tracker import TRACKER

FORMAT = 1
CONFIG, ENVIRONMENT = RUN_CONFIG_FILE, "environment.json"
_DIGEST_LENGTH = 10
_LOCK_TIMEOUT_SECONDS = 5  # for a job that has just been killed to release the lock

log = logging.getLogger(__name__)


class RunDirectory:
    """The directory at `path`, in which `request` trains on the data with this `fingerprint`.

    `match` is how it resumes the run that is already there. Then `config` has the settings that the run began with.
    """

    def __init__(self, path: Path, request: RunRequest, fingerprint: str, match: RunMatch | None = None) -> None:
        self.path, self.request, self.fingerprint, self.match = path, request, fingerprint, match
        self.record = match.record if match else SavedRun.from_request(request)
        self.config = TrainConfig.from_dict(match.config) if match else request.config
        self.identity = get_identity(self.config) | {"data": fingerprint}

    @classmethod
    def from_new_request(cls, request: RunRequest, fingerprint: str) -> Self:
        """Return the directory of a request that resumes no run. No two jobs of a sweep share one."""
        request.command.require_known_keys(request.config)
        if path := _get_explicit_path(request):
            return cls(path, request, fingerprint)
        identity_digest = compute_digest(request.identity | {"data": fingerprint})[:_DIGEST_LENGTH]
        name = [request.config.name, request.config.data.kind, identity_digest, _get_sweep_suffix(request)]
        return cls(Path(DEFAULT_RUNS_DIRECTORY).absolute() / "-".join(filter(None, name)), request, fingerprint)

    @contextmanager
    def acquire_lock(self, distributed: DistributedContext) -> Iterator[None]:
        """Lock the directory on rank 0 inside the block, and delete the partial files of a killed job."""
        with ExitStack() as stack:
            with distributed.synchronize_errors():
                if distributed.is_global_zero:
                    if not stack.enter_context(try_lock(self.path / ".lock", _LOCK_TIMEOUT_SECONDS)):
                        raise UserError(f"Another job is writing {self.path}. Wait for it, or choose another run_dir.")
                    remove_partial_files(self.path)
            yield

    def load_last_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None for a new run.

        Raises `UserError` if the directory holds another run, or files that a new run would overwrite.
        """
        if not (self.path / LAST).exists():
            names = (BEST, CONFIG, RECORD, ENVIRONMENT, METRICS, SAMPLES, TENSORBOARD, TRACKER)
            if existing := [name for name in names if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} has no {LAST} to resume from, and a new run would overwrite its "
                    f"{', '.join(existing)}. Choose another run_dir."
                )
            return None
        checkpoint = Checkpoint.load(self.path / LAST)
        if checkpoint.training is None:
            raise UserError(f"{self.path / LAST} holds weights alone. Start a new run from it with init_from.")
        if changed := self._describe_differences(checkpoint.settings, checkpoint.training["fingerprint"]):
            if checkpoint.global_step == 0 and not (self.path / BEST).exists():
                return None  # that run has no trained weights to lose
            raise UserError(
                f"{self.path} holds a different run:\n{format_list(changed)}\n"
                "Undo these to resume it, or choose another run_dir. init_from=RUN starts a new run from its weights."
            )
        settings = dict(flatten_config(self.config))
        length_keys = [
            key for key in find_changed_keys(settings, self.request.settings, LENGTH_KEYS) if key in settings
        ]
        changed = [_describe_change(key, settings, self.request.settings) for key in length_keys]
        if changed := changed + self._describe_changed_keys(self.record):
            log.info(
                "%s keeps the settings that it began with, although the defaults have changed:\n%s\n"
                "Set name or run_dir to start a new run with the current ones.",
                self.path,
                format_list(changed, 8),
            )
        return checkpoint

    def _describe_differences(self, saved_config: TrainConfig, saved_fingerprint: str) -> list[str]:
        """Return a line for each setting in which the checkpoint in this directory is not the requested run's."""
        lines = ["data: its images or captions are not the same"] * (saved_fingerprint != self.fingerprint)
        # Another job may have written this directory between the search for a match and the lock.
        if self.match is None and not (run := SavedRun.load(self.path)).match(self.request, self.path, False):
            return lines + self._describe_changed_keys(run)
        config = inherit_length_limits(self.config, saved_config)
        if config.vlm is not None:
            config = config.replace(vlm=config.vlm.inherit_revision(saved_config.vlm))
        saved, expected = get_identity(saved_config), get_identity(config)
        return lines + [_describe_change(key, saved, expected) for key in find_changed_keys(saved, expected)]

    def _describe_changed_keys(self, run: SavedRun) -> list[str]:
        saved, keys = dict(flatten_config(run.config)), run.find_changed_keys(self.request, self.path)
        return [_describe_change(key, saved, self.request.settings) for key in keys]

    def write_metadata(self, config: TrainConfig) -> None:
        """Write `config` and the record of commands, and append this job's environment if it has changed."""
        self.record.save(self.path)
        write_text(self.path / CONFIG, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
        path = self.path / ENVIRONMENT
        environments = read_json(path)["environments"] if path.exists() else []
        if (current := _describe_environment()) not in environments[-1:]:
            write_json(path, {"format_version": FORMAT, "environments": [*environments, current]})


def find_matching_runs(request: RunRequest) -> list[tuple[Path, RunMatch]]:
    """Return the saved runs that `request` resumes if its data is theirs, with the most similar first."""
    if path := _get_explicit_path(request):
        match = SavedRun.load(path).match(request, path, compare_names=False) if (path / LAST).exists() else None
        return [(path, match)] if match else []
    suffix = _get_sweep_suffix(request)
    pattern = re.compile(rf".+-[0-9a-f]{{{_DIGEST_LENGTH}}}" + re.escape(f"-{suffix}" * bool(suffix)))
    matches = []
    for checkpoint_path in sorted(Path(DEFAULT_RUNS_DIRECTORY).absolute().glob(f"*/{LAST}")):
        path = checkpoint_path.parent
        if not pattern.fullmatch(path.name):
            continue
        try:
            is_candidate = SavedRun.load(path, avoid_checkpoint=True).match(request, path, compare_names=True)
        except UserError as error:  # another run's damaged files must not stop this one
            log.warning("Cannot tell whether this command began %s: %s", path, error)
            continue
        if is_candidate and (match := SavedRun.load(path).match(request, path, compare_names=True)):
            matches.append((path, match))
    return sorted(matches, key=lambda item: -item[1].similarity)


def _get_explicit_path(request: RunRequest) -> Path | None:
    run_dir = request.config.run_dir
    return Path(run_dir, _to_directory_name(request.command.swept)) if run_dir else None


def _get_sweep_suffix(request: RunRequest) -> str:
    """Return the name of the swept overrides that the digest of the identity does not cover."""
    keys = {override: get_override_key(override) for override in request.command.swept}
    roles = {Role.RUNTIME, Role.LENGTH}
    return _to_directory_name(
        [item for item, key in keys.items() if key == "trainer" or TrainConfig.get_roles(key) & roles]
    )


def _describe_change(key: str, saved: Spec, requested: Spec) -> str:
    return f"{key}: was {saved.get(key, ABSENT)}, is now {requested.get(key, ABSENT)}"


def _to_directory_name(overrides: Sequence[str]) -> str:
    """Return a valid directory name that is unique to `overrides`."""
    name = ",".join(overrides)
    sanitized = re.sub(r"[^\w.,=+-]", "_", name)[:100]
    return sanitized if sanitized == name else f"{sanitized}-{compute_digest(name)[:6]}"


def _describe_environment() -> Mapping[str, Any]:
    """Return the versions of Python and of every installed package, and the commit of a source checkout."""
    packages = {package.name: package.version for package in distributions()}
    # An installed copy may be inside an unrelated repository, whose commit must not be recorded.
    is_tracked = _run_git("ls-files", Path(__file__).name)
    commit = _run_git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*") if is_tracked else None
    return {"python": platform.python_version(), "git_commit": commit, "packages": dict(sorted(packages.items()))}


def _run_git(*arguments: str) -> str | None:
    """Return the output of `git` in this module's directory, or None if there is none or `git` is not installed."""
    try:
        result = subprocess.run(["git", *arguments], cwd=Path(__file__).parent, capture_output=True, text=True)
    except OSError:
        return None
    return result.stdout.strip() or None
