"""Logging and error reporting on standard error, with control characters escaped."""

import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from captioner.errors import UserError
from captioner.escaping import escape_line, escape_text

_format_warning = warnings.formatwarning


class _EscapingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(escape_text(self.format(record)), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send captioner's log to standard error, and escape libraries' logs, warnings and tracebacks as well."""
    logger = logging.getLogger("captioner")
    logger.handlers, logger.propagate = [_EscapingHandler()], False
    logger.setLevel(logging.INFO)
    logging.lastResort = _EscapingHandler(logging.WARNING)
    warnings.formatwarning = lambda *args, **kwargs: escape_text(_format_warning(*args, **kwargs))
    sys.excepthook = _print_traceback


def _print_traceback(error_type: object, error: BaseException, frames: object) -> None:
    sys.stderr.write(escape_text("".join(traceback.format_exception(error))))


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit without a traceback on a `UserError`, an operating system error, a closed pipe or Ctrl-C."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as in `captioner caption ... | head`
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno is None:
            raise
        sys.exit(escape_line(f"error: {error}. Check the path, its permissions and the free space."))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
