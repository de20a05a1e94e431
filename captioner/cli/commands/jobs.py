"""Signal handling for the commands that may run as cluster jobs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from captioner.runtime import signals
from captioner.runtime.console import configure_logging


@contextmanager
def handle_interruptions() -> Iterator[None]:
    """Defer signals, and exit with 128 plus the signal's number if the job stops for one.

    Enter this before importing torch, which takes seconds, so that an early signal is deferred too.
    """
    configure_logging()  # a job that submitit starts bypasses the console script
    with signals.defer_signals():
        try:
            yield
        except signals.Interrupted as interruption:
            logging.getLogger(__name__).info("Stopped by %s.", interruption.signal.name)
            sys.exit(128 + interruption.signal)
