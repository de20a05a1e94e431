"""Train, evaluate and run image-captioning models."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from captioner.errors import UserError

if TYPE_CHECKING:
    from captioner.inference.captioner import Captioner

__all__ = ["Captioner", "UserError", "evaluate", "train"]


def train(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Path:
    """Start or resume the run that the Hydra `overrides` describe, as `captioner train` does, and return its directory.

    `config_dir` is a directory of further config groups. In the main thread, Ctrl-C saves the run and then raises
    `KeyboardInterrupt`. Invalid input raises `UserError`.
    """
    from captioner.config.composition import compose_command
    from captioner.runtime.library_call import wrap_library_call

    with wrap_library_call(overrides):
        from captioner.runtime.launcher import launch_job
        from captioner.training.fit import train_run

        config, command = compose_command("train", overrides, config_dir=str(config_dir) if config_dir else None)
        return launch_job(partial(train_run, config, command), config.trainer).run_directory


def evaluate(run: str | Path, overrides: Sequence[str] = (), trust_code: bool = False) -> dict[str, Any]:
    """Score `run` with the Hydra `overrides`, as `captioner evaluate` does, and return the content of `metrics.json`.

    `trust_code` allows a run that names classes from outside captioner. Invalid input raises `UserError`.
    """
    from captioner.runtime.library_call import wrap_library_call

    with wrap_library_call(overrides):
        from captioner.evaluation.api import evaluate_run

        return evaluate_run(Path(run), list(overrides), trust_code=trust_code)


def __getattr__(name: str) -> Any:
    # Imported lazily, so that commands which do not need torch start quickly.
    if name == "Captioner":
        from captioner.inference.captioner import Captioner

        return Captioner
    raise AttributeError(f"module 'captioner' has no attribute '{name}'")
