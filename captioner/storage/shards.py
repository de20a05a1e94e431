"""A directory of safetensors files, each written atomically and never modified.

So a killed writer loses one shard at most, and any number of jobs can read and write at once, on a network file system
too. A process verifies a shard's checksum when it first looks up one of its keys, and reads no other shard's data.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from captioner.storage.digests import get_file_stamp
from captioner.storage.files import open_atomic

_CHECKSUM_KEY = "checksum"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Shard:
    """A memory-mapped file. `checksum` is None if it was written without one."""

    path: Path
    stamp: list[int]
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    checksum: str | None
    is_valid: bool | None = None  # None until it is verified


class Shards[Rows: int | slice]:
    """Maps string keys to rows of shards. A subclass implements `_list_rows`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._shards: dict[Path, Shard] = {}
        self._damaged_stamps: dict[Path, list[int]] = {}
        self._locations: dict[str, tuple[tuple[Shard, Rows], ...]] = {}  # shards may overlap

    def refresh(self) -> None:
        """Index the shards that are new to this process, including the replacements of damaged ones."""
        for path in sorted(set(self.directory.glob("*.safetensors")) - self._shards.keys()):
            self._open_shard(path)

    def is_writable(self) -> bool:
        """Return whether this process may add shards."""
        ancestor = next(path for path in (self.directory, *self.directory.parents) if os.access(path, os.F_OK))
        return ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)

    def _list_rows(self, shard: Shard) -> Iterable[tuple[str, Rows]]:
        """Return each key of `shard` with its index into the first axis of the shard's arrays."""
        raise NotImplementedError

    def _find_rows(self, key: str) -> tuple[Shard, Rows] | None:
        """Return a verified shard that holds `key` and the key's rows, or None if there is no such shard."""
        for shard, rows in self._locations.get(key, ()):
            if self._verify_shard(shard):
                return shard, rows
        return None

    def _get_rows(self, key: str) -> tuple[Shard, Rows]:
        """Return the result of `_find_rows` for a `key` that must be present."""
        if (location := self._find_rows(key)) is None:
            raise KeyError(key)
        return location

    def _write_shard(self, path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """Write `tensors`, the JSON-serializable `metadata` and their checksum to `path`, and index the file."""
        checksum = _compute_checksum({name: tensor.detach().numpy() for name, tensor in tensors.items()}, metadata)
        header = {name: json.dumps(value) for name, value in {**metadata, _CHECKSUM_KEY: checksum}.items()}
        with open_atomic(path) as file:
            file.write(safetensors.torch.save(tensors, header))
        self._open_shard(path)

    def _open_shard(self, path: Path) -> None:
        """Map the file at `path` and index its keys. Only its header is read."""
        try:
            stamp = get_file_stamp(path)
            if self._damaged_stamps.get(path) == stamp:
                return
            # These arrays are views of a memory map, which keeps no file descriptor open.
            with safe_open(path, "pt") as file:
                arrays = {name: file.get_tensor(name).numpy() for name in file.offset_keys()}
                metadata = {name: json.loads(text) for name, text in file.metadata().items()}
            shard = Shard(path, stamp, arrays, metadata, metadata.pop(_CHECKSUM_KEY, None))
            entries = list(self._list_rows(shard))
        except (FileNotFoundError, PermissionError):  # deleted by another job, or private to another user
            return
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError):
            self._discard_shard(path, stamp)
            return
        self._shards[path] = shard
        for key, rows in entries:
            self._locations[key] = (*self._locations.get(key, ()), (shard, rows))

    def _verify_shard(self, shard: Shard) -> bool:
        """Return whether `shard` matches its checksum, which is computed once. A damaged shard is discarded."""
        if shard.is_valid is None:
            shard.is_valid = shard.checksum is None or shard.checksum == _compute_checksum(shard.arrays, shard.metadata)
            if not shard.is_valid:
                self._discard_shard(shard.path, shard.stamp)
        return shard.is_valid

    def _discard_shard(self, path: Path, stamp: list[int]) -> None:
        """Delete the damaged file at `path`, unless its `stamp` shows that another job has already replaced it."""
        log.warning("The shard %s is damaged. Its rows are computed again when they are needed.", path)
        self._shards.pop(path, None)
        self._damaged_stamps[path] = stamp
        with suppress(OSError):  # the cache may be read-only
            if get_file_stamp(path) == stamp:
                path.unlink()


def _compute_checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> str:
    """Return the XXH3 digest of `metadata` and of each array's name, dtype, shape and bytes."""
    checksum = xxhash.xxh3_64(json.dumps(sorted(metadata.items())).encode())
    for name, array in sorted(arrays.items()):
        checksum.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        checksum.update(array.reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()
