"""The location of the cache, and the checksummed index files in it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from platformdirs import user_cache_path

from captioner.errors import UserError
from captioner.storage.files import write_text


def get_cache_directory() -> Path:
    """Return the absolute path of `$CAPTIONER_CACHE`, or of the platform's cache directory if that is unset."""
    return Path(os.environ.get("CAPTIONER_CACHE") or user_cache_path("captioner")).expanduser().absolute()


def read_index(path: Path) -> Any:
    """Return the value that `write_index` stored at `path`, or None if the file is absent, unreadable or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(content) if checksum == xxhash.xxh3_64_hexdigest(content).encode() else None


def write_index(path: Path, value: object) -> None:
    """Store the JSON-serializable `value` at `path` with a checksum, if the cache can be written.

    An index only saves time, so a read-only or full cache is not an error.
    """
    content = json.dumps(value)
    with suppress(UserError):
        write_text(path, f"{xxhash.xxh3_64_hexdigest(content.encode())}\n{content}")
