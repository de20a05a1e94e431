"""Prefetching in threads.

Decoding images and copying from memory maps both release the GIL, so threads are as fast as a DataLoader's worker
processes. Unlike those, they do not exit on a scheduler's signal, outlive a killed job, or hold its locks.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice


def map_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, prefetch_count: int
) -> Iterator[R]:
    """Yield `function` of each of `items` in order, computing up to `prefetch_count` results ahead.

    `worker_count` is the number of threads. With 0, each result is computed on demand in the calling thread.
    """
    if worker_count == 0:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_in_chunks[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, chunk_size: int
) -> Iterator[R]:
    """Yield `function` of each of `items` in order, computing `chunk_size` at a time in `worker_count` threads.

    The threads are idle while the caller consumes a chunk, because they would stall a caller that uses every core.
    """
    remaining = iter(items)
    with ThreadPoolExecutor(worker_count) as pool:
        while results := list(pool.map(function, islice(remaining, chunk_size))):
            yield from results
