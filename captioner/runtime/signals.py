"""Defers signals, so that long loops can stop at a point where their state can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # a scheduler's warnings of the time limit; submitit sends USR2
HANDLED_SIGNALS = (*REQUEUE_SIGNALS, signal.SIGINT, signal.SIGTERM)  # by ascending priority: cancellations come last

_first_received_at: dict[int, float] = {}


class Interrupted(BaseException):
    """Raised on every rank to stop the job for `signal`, after its resumable state has been saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal = signal.Signals(signal_number)


def get_pending_priority() -> int:
    """Return the highest 1-based index in `HANDLED_SIGNALS` of a signal that this process has deferred, or 0."""
    priorities = enumerate(HANDLED_SIGNALS, start=1)
    return max((priority for priority, number in priorities if number in _first_received_at), default=0)


def get_pending_signal() -> signal.Signals | None:
    """Return the signal of the highest priority that this process has deferred, or None."""
    return HANDLED_SIGNALS[priority - 1] if (priority := get_pending_priority()) else None


@contextmanager
def defer_signals(owns_process: bool = True) -> Iterator[None]:
    """Record signals instead of acting on them. Python delivers them to the main thread, so elsewhere this is a no-op.

    A second Ctrl-C exits at once if `owns_process`, and otherwise raises `KeyboardInterrupt` in the calling program.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_outermost = not isinstance(signal.getsignal(signal.SIGTERM), _SignalRecorder)
    previous_handlers = {number: signal.signal(number, _SignalRecorder(owns_process)) for number in HANDLED_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if is_outermost:
            _first_received_at.clear()


@dataclass
class _SignalRecorder:
    owns_process: bool

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        first_time = _first_received_at.setdefault(signal_number, time.monotonic())
        # One Ctrl-C arrives twice in a worker: from the terminal, and forwarded by its parent.
        if signal_number == signal.SIGINT and time.monotonic() - first_time > 1:
            if self.owns_process:
                os._exit(128 + signal_number)
            raise KeyboardInterrupt
