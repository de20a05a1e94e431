"""Runs a job inside a caller's program, such as a notebook."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from captioner.errors import UserError
from captioner.runtime import signals
from captioner.runtime.console import configure_logging


@contextmanager
def wrap_library_call(overrides: Sequence[str]) -> Iterator[None]:
    """Validate `overrides`, and forward a signal to the caller's own handler once the job has saved and stopped."""
    is_list = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not (is_list and all(type(override) is str for override in overrides)):
        raise UserError(f"overrides must be a list of strings such as ['seed=1']; got {overrides!r}.")
    if not logging.getLogger("captioner").hasHandlers():
        configure_logging()
    try:
        with signals.defer_signals(owns_process=False):
            yield
    except signals.Interrupted as interruption:
        signal.raise_signal(interruption.signal)
        raise KeyboardInterrupt from None  # the handler has returned, but the job has no result
