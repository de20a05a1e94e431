"""Sends a run's history to the Lightning loggers of the `logger` config group."""

import inspect
import logging
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, MLFlowLogger, WandbLogger

from captioner.config.trainer_schema import LoggerConfig
from captioner.errors import UserError
from captioner.registry import find_factory
from captioner.storage.digests import compute_digest
from captioner.storage.json_files import read_json, write_json

TRACKER = "tracker.json"

_SERVICES: dict[str, type[Logger]] = {"wandb": WandbLogger, "mlflow": MLFlowLogger}
# The constructor arguments for the name and the id of a remote run.
_RUN_ARGUMENTS = {WandbLogger: ("name", "id"), MLFlowLogger: ("run_name", "run_id")}

log = logging.getLogger(__name__)


def get_logger_specs(config: LoggerConfig | None) -> list[dict[str, Any]]:
    """Return the validated options of each logger: `logger` itself, and each section under it that has a `kind`."""
    section = {} if config is None else config.to_dict()
    nested = {name: spec for name, spec in section.items() if isinstance(spec, Mapping) and "kind" in spec}
    options = {name: value for name, value in section.items() if name not in nested}
    if options.get("kind", "none") == "none" and (unused := sorted(options.keys() - {"kind"})):
        raise UserError(f"logger.{unused[0]} belongs to no logger. With several loggers, set logger.NAME.{unused[0]}.")
    return [_validate_spec(dict(spec)) for spec in (options, *nested.values()) if spec.get("kind", "none") != "none"]


def _validate_spec(spec: dict[str, Any]) -> dict[str, Any]:
    kind = spec["kind"]
    _find_logger_class(kind)
    if kind in _SERVICES and find_spec(kind) is None:
        raise UserError(f"logger={kind} needs a package that is not installed. Run: pip install 'captioner[{kind}]'")
    if kind == "mlflow":
        spec["tracking_uri"] = spec.get("tracking_uri") or os.environ.get("MLFLOW_TRACKING_URI")
        if not spec["tracking_uri"]:
            raise UserError("logger=mlflow requires a tracking URI. Set MLFLOW_TRACKING_URI, or logger.tracking_uri.")
    return spec


def _find_logger_class(kind: str) -> type[Logger]:
    logger_class = find_factory("logger", kind, trust_code=True) if "." in str(kind) else _SERVICES.get(kind)
    if not (isinstance(logger_class, type) and issubclass(logger_class, Logger)):
        raise UserError(f"logger.kind must be wandb, mlflow, none or the path of a Lightning Logger; got {kind!r}.")
    return logger_class


def _build_logger(run_directory: Path, run_id: str | None, kind: str, **options: Any) -> Logger:
    logger_class, defaults = _find_logger_class(kind), dict[str, Any]()
    if "save_dir" in inspect.signature(logger_class).parameters and not issubclass(logger_class, MLFlowLogger):
        defaults["save_dir"] = run_directory
    for service_class, (name_argument, id_argument) in _RUN_ARGUMENTS.items():
        if issubclass(logger_class, service_class):
            defaults |= {name_argument: run_directory.name, id_argument: run_id}
    return logger_class(**defaults | options)


class Tracker(Logger):
    """Feeds one Lightning logger from the run's history, and exposes that logger's attributes to callbacks.

    A service cannot retract a value, so `tracker.json` records the remote run's id and the last entry sent to it. A
    resumed job skips the steps that it repeats and sends those that are missing. Other logger classes have no common
    way to reopen a run, so they receive the whole history in each job.
    """

    def __init__(self, spec: Mapping[str, Any], run_directory: Path, hyperparameters: Mapping[str, Any]) -> None:
        super().__init__()
        self.path, self.kind, self.has_failed = run_directory / TRACKER, spec["kind"], False
        self.key = compute_digest([spec, hyperparameters])
        self.is_resumable = issubclass(_find_logger_class(self.kind), tuple(_RUN_ARGUMENTS))
        self.record = self._read_records().get(self.key, {"id": None, "sent": [0, False]})
        try:
            self.logger = _build_logger(run_directory, self.record["id"], **spec)
            getattr(self.logger, "experiment", None)  # connects to the service
            if self.record["id"] is None:
                self.logger.log_hyperparams(dict(hyperparameters))
        except Exception as error:  # each service has its own exception types
            raise UserError(f"Cannot log to {self.kind}: {error}\nFix that, or continue with logger=none.") from error
        self._update_record(id=self.logger.version)

    def __getattr__(self, name: str) -> Any:
        if name == "logger":
            raise AttributeError(name)
        return getattr(self.logger, name)

    @property
    def name(self) -> str | None:
        return self.logger.name

    @property
    def version(self) -> int | str | None:
        return self.logger.version

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Ignore `metrics`: the Trainer's first logger also receives them, and they arrive through `add_entry`."""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.logger.log_hyperparams(params, *args, **kwargs)

    def add_entry(self, entry: Mapping[str, Any]) -> None:
        """Send the history `entry`, unless it has been sent before."""
        previous, position = self.record["sent"], [entry["step"], "samples" in entry]  # a step's validation comes last
        if self.has_failed or position <= previous:
            return
        self._update_record(sent=position)  # first, so that a kill in between cannot repeat the entry
        try:
            self.logger.log_metrics(entry["values"], entry["step"])
            self.logger.save()
        except Exception as error:
            self._update_record(sent=previous)
            self._disable(error)

    def close(self, is_finished: bool) -> None:
        """End the logger's run, as successful if `is_finished`."""
        try:
            if isinstance(self.logger, WandbLogger):  # otherwise a sweep's next job would join this run
                self.logger.experiment.finish(exit_code=int(not is_finished))
            elif not self.has_failed:
                unfinished_status = "KILLED" if isinstance(self.logger, MLFlowLogger) else "failed"
                self.logger.finalize("success" if is_finished else unfinished_status)
        except Exception as error:
            self._disable(error)

    def _read_records(self) -> dict[str, Any]:
        return read_json(self.path) if self.path.exists() else {}

    def _update_record(self, **changes: Any) -> None:
        self.record.update(changes)
        if self.is_resumable:
            write_json(self.path, self._read_records() | {self.key: self.record})

    def _disable(self, error: Exception) -> None:
        self.has_failed = True
        log.warning("Logging to %s failed, and is disabled for the rest of this job: %s", self.kind, error)
