"""`captioner train [OVERRIDE...]`"""

from functools import partial
from typing import TYPE_CHECKING

from captioner.cli.commands.jobs import handle_interruptions
from captioner.config.command import Command
from captioner.config.composition import run_jobs

if TYPE_CHECKING:
    from captioner.config.schema import TrainConfig


def main(argv: list[str]) -> None:
    run_jobs("train", _run_job, argv)


def _run_job(config: "TrainConfig", command: Command) -> float | None:
    """Train one run, and return its best validation score, which Hydra's optimizing sweepers require."""
    with handle_interruptions():
        from captioner.runtime.launcher import launch_job
        from captioner.training.fit import run_training_job

        return launch_job(partial(run_training_job, config, command), config.trainer)
