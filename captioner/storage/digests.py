"""Content digests, and the cache that avoids reading an unchanged file twice."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from captioner.errors import UserError
from captioner.storage.cache import get_cache_directory, read_index, write_index

_DIGEST_LENGTH = 32
# A file that changed more recently could change again with the same timestamps, so its result is not cached.
_MIN_CACHED_AGE_NS = 3 * 10**9


def compute_digest(value: object) -> str:
    """Return the truncated SHA-256 digest of the JSON-serializable `value`."""
    return compute_bytes_digest(json.dumps(value, sort_keys=True).encode())


def compute_bytes_digest(content: bytes) -> str:
    """Return the digest that `compute_file_digests` returns for a file that holds `content`."""
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def compute_file_digests(paths: Sequence[Path]) -> list[str]:
    """Return the truncated SHA-256 digest of the content of each of `paths`."""
    return map_files_cached("digests-1", _hash_file, paths)


def get_file_stamp(path: Path) -> list[int]:
    """Return the change time, modification time, size and inode of `path`, which change when it is written."""
    stat = path.stat()
    return [stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size, stat.st_ino]


def map_files_cached[T](cache_name: str, function: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
    """Return `function(path)` for each of `paths`, computed in a thread pool.

    Each result must be JSON-serializable. It is cached under `cache_name` until the file's stamp changes.
    """
    paths_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    results: dict[Path, T] = {}
    try:
        for directory, files in paths_by_directory.items():
            results.update(zip(files, _map_directory_cached(cache_name, function, directory, files), strict=True))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check the file.") from error
    return [results[path] for path in paths]


def _map_directory_cached[T](
    cache_name: str, function: Callable[[Path], T], directory: Path, files: list[Path]
) -> list[T]:
    """Return `function` of each of `files`, which are all in `directory` and so share one index."""
    index_path = get_cache_directory() / cache_name / f"{compute_digest(str(directory.absolute()))}.index"
    index = read_index(index_path) or {}  # file name -> [stamp, result]
    max_change_time = time.time_ns() - _MIN_CACHED_AGE_NS
    stamps = {path: get_file_stamp(path) for path in files}
    stale_files = [path for path in files if index.get(path.name, [None])[0] != stamps[path]]
    with ThreadPoolExecutor() as pool:
        for path, result in zip(stale_files, pool.map(function, stale_files), strict=True):
            index[path.name] = [stamps[path] if stamps[path][0] < max_change_time else None, result]
    if stale_files:
        write_index(index_path, index)
    return [index[path.name][1] for path in files]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
