"""Garbage collector settings for a process that captioner owns."""

import gc


def reduce_full_collections() -> None:
    """Make full collections rare: a corpus and torch's modules are millions of objects that never become garbage.

    Young generations are collected as often as before, so a reference cycle that holds a tensor is freed promptly.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
