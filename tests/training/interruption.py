"""Interrupts training jobs in this process, at a chosen call of a method."""

import signal

import pytest

from captioner.training.module import CaptioningModule
from tests.runs import run_training

TRAINING_STEP = (CaptioningModule, "training_step")
_MAX_JOB_COUNT = 30


class SimulatedKill(BaseException):
    """Ends a job without letting it save."""


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


def simulate_kill():
    raise SimulatedKill


def train_with_interruptions(run_directory, overrides, method, every, interrupt=send_sigterm):
    """Repeat one command until the run finishes, and return the number of interrupted jobs.

    Each job calls `interrupt` before call number `every` of `method`, which is a pair of a class and an attribute name.
    """
    original, call_count = getattr(*method), 0

    def count_call(*arguments, **keywords):
        nonlocal call_count
        call_count += 1
        if call_count == every:
            interrupt()
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*method, count_call)
        for interruption_count in range(_MAX_JOB_COUNT):
            call_count = 0
            try:
                run_training(run_directory, *overrides)
            except SimulatedKill:
                continue
            except SystemExit as error:
                if error.code != 128 + signal.SIGTERM:
                    raise
            else:
                return interruption_count
    raise AssertionError(f"The run did not finish in {_MAX_JOB_COUNT} jobs.")
