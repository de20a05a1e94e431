"""Pins the files that an extractor reads by their digests, so that they can be moved without changing the store key."""

import logging
from pathlib import Path

from captioner.errors import UserError
from captioner.storage.digests import compute_file_digests

log = logging.getLogger(__name__)


def require_path(path: Path, config_key: str) -> Path:
    """Return `path`, the value of `config_key`, or raise `UserError` if it does not exist."""
    if not path.exists():
        raise UserError(f"There is no {path}. Set {config_key}=PATH to its current location.")
    return path


def update_digest(pinned_digest: str | None, current_digest: str, path: Path) -> str:
    """Return `current_digest`, on which the store key depends, and warn if `path` had another `pinned_digest`."""
    if pinned_digest not in (None, current_digest):
        log.warning("%s has changed since the run began. Its current content is used.", path)
    return current_digest


def pin_file_digest(path: Path, pinned_digest: str | None, config_key: str) -> str:
    """Return the current digest of the file `path`, which is the value of `config_key`.

    A missing file keeps its `pinned_digest`, so stored features stay usable, and it is an error only when it is read.
    """
    if pinned_digest and not path.exists():
        return pinned_digest
    (current_digest,) = compute_file_digests([require_path(path, config_key)])
    return update_digest(pinned_digest, current_digest, path)
