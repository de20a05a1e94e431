"""Atomic file writes, and reading of users' text files."""

import io
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from captioner.errors import UserError

_PARTIAL_NAME = re.compile(r"\.(.+)\.[0-9a-f]{32}\.partial", re.DOTALL)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file, which is synced to disk and renamed to `path` when the block succeeds.

    Until then, `path` keeps its old content. Parent directories are created, and an `OSError` becomes a `UserError`.
    """
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free some disk space, or choose a writable directory."
        ) from error


def remove_partial_files(directory: Path, name: str | None = None) -> None:
    """Delete the temporary files that a killed `open_atomic` left in `directory`, for the target `name` or for all.

    Files with any other name pattern are kept. The caller must hold the lock on the targets.
    """
    for path in directory.glob(".*.partial"):
        match = _PARTIAL_NAME.fullmatch(path.name)
        if match and name in (None, match[1]) and path.is_file():
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # A file name in `text` may contain lone surrogates.


def read_text(path: Path) -> str:
    """Return the text of the UTF-8, UTF-16 or UTF-32 file `path`, with universal newlines and no byte-order mark."""
    try:
        content = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} is not UTF-8 text (line {line_number}). Save it as UTF-8.") from error
