"""File locks that the kernel releases when their process exits, so a killed job never blocks the next one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from captioner.errors import UserError


@contextmanager
def try_lock(path: Path, timeout: float = 0) -> Iterator[bool]:
    """Yield whether the lock file `path` was acquired within `timeout` seconds, and hold it until the block exits.

    The lock is an `flock`, which Linux also enforces across NFS.
    """
    try:
        lock = FileLock(path, fallback_to_soft=False)
        lock.acquire(timeout=timeout)
    except Timeout:
        yield False
        return
    except (OSError, NotImplementedError) as error:
        raise UserError(
            f"Cannot lock {path}: {error}. Choose a writable directory on a file system that supports flock."
        ) from error
    try:
        yield True
    finally:
        lock.release()
