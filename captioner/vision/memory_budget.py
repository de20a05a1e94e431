"""Limits the memory that concurrent threads use for decoded images."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class PixelBudget:
    """A semaphore that counts pixels: the reservations of all threads total at most `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._available = capacity
        self._admission_lock = threading.Lock()
        self._released = threading.Condition()
        self._thread_state = threading.local()

    @contextmanager
    def reserve(self, count_pixels: Callable[[], int]) -> Iterator[None]:
        """Block until `count_pixels()` pixels are available, and hold them until the block exits.

        One thread at a time calls `count_pixels` and waits. This keeps small requests from starving a large one, and
        bounds what `count_pixels` itself allocates: opening a WebP file allocates its canvas. A request above
        `capacity` runs alone. A nested reservation does not wait, because it would deadlock.
        """
        if getattr(self._thread_state, "has_reservation", False):
            count_pixels()
            yield
            return
        with self._admission_lock:
            pixel_count = min(count_pixels(), self.capacity)
            with self._released:
                self._released.wait_for(lambda: self._available >= pixel_count)
                self._available -= pixel_count
        self._thread_state.has_reservation = True
        try:
            yield
        finally:
            self._thread_state.has_reservation = False
            with self._released:
                self._available += pixel_count
                self._released.notify()
