"""Near-duplicate search over perceptual hashes, by bit sampling (Indyk and Motwani, 1998).

Each of `_TABLE_COUNT` tables buckets the hashes by `_KEY_BITS` of their bits. A hash is compared with at most
`_MAX_BUCKET_COMPARISONS` others per table, so the time is that of sorting, however many hashes are alike.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from captioner.data.duplicates.perceptual_hash import COLOR_BYTES, HASH_BITS, generate_fixed_bytes

MAX_HAMMING_DISTANCE = 32
MAX_COLOR_DISTANCE = 4  # in 8-bit levels

_SIGN_BYTES = HASH_BITS // 8
_TABLE_COUNT = 48
_KEY_BITS = 20
_MAX_BUCKET_COMPARISONS = 32

Indices = NDArray[np.intp]


class _HashArrays(NamedTuple):
    """The N non-empty hashes of a sequence."""

    indices: Indices  # [N] indices in the sequence
    signs: NDArray[np.uint64]  # [N, HASH_BITS / 64]
    colors: NDArray[np.int16]  # [N, COLOR_BYTES]
    has_colors: NDArray[np.bool_]  # [N]


def group_duplicates(hashes: Sequence[str]) -> list[int]:
    """Return for each of `hashes` the lowest index in its group of near-duplicates. Groups are transitive.

    An empty hash is in a group of its own.
    """
    arrays = _parse_hashes(hashes)
    roots = np.arange(len(hashes))
    for keys in _generate_bucket_keys(arrays):
        order = np.argsort(keys, kind="stable")
        sorted_keys = keys[order]
        for offset in range(1, _MAX_BUCKET_COMPARISONS + 1):
            starts = np.flatnonzero(sorted_keys[offset:] == sorted_keys[:-offset])
            if not len(starts):
                break
            first, second = order[starts], order[starts + offset]
            matches = _compare_hashes(arrays, first, arrays, second)
            roots = _merge_groups(roots, arrays.indices[first[matches]], arrays.indices[second[matches]])
    return roots.tolist()


def find_duplicates(hashes: Sequence[str], known_hashes: Sequence[str]) -> list[bool]:
    """Return for each of `hashes` whether it is a near-duplicate of any of `known_hashes`."""
    queries, known = _parse_hashes(hashes), _parse_hashes(sorted(set(known_hashes)))
    is_duplicate = np.zeros(len(hashes), dtype=np.bool_)
    for query_keys, known_keys in zip(_generate_bucket_keys(queries), _generate_bucket_keys(known), strict=True):
        order = np.argsort(known_keys, kind="stable")
        starts, ends = (np.searchsorted(known_keys[order], query_keys, side) for side in ("left", "right"))
        for offset in range(_MAX_BUCKET_COMPARISONS):
            rows = np.flatnonzero((starts + offset < ends) & ~is_duplicate[queries.indices])
            if not len(rows):
                break
            is_duplicate[queries.indices[rows]] = _compare_hashes(queries, rows, known, order[starts[rows] + offset])
    return is_duplicate.tolist()


def _parse_hashes(hashes: Sequence[str]) -> _HashArrays:
    lengths = np.fromiter(map(len, hashes), dtype=np.intp, count=len(hashes))
    width = _SIGN_BYTES + COLOR_BYTES
    content = bytes.fromhex("".join(text.ljust(2 * width, "0") for text in hashes if text))
    rows = np.frombuffer(content, dtype=np.uint8).reshape(-1, width)
    indices = np.flatnonzero(lengths)
    signs = np.ascontiguousarray(rows[:, :_SIGN_BYTES]).view(np.uint64)
    return _HashArrays(indices, signs, rows[:, _SIGN_BYTES:].astype(np.int16), lengths[indices] == 2 * width)


def _generate_bucket_keys(arrays: _HashArrays) -> Iterator[NDArray[np.uint64]]:
    """Yield each table's [N] keys, which are equal for hashes that agree in the table's sampled bits."""
    for table in range(_TABLE_COUNT):
        # Each 64-bit word is sampled at its own bit positions, so the masked words can be combined without overlap.
        positions = np.argsort(generate_fixed_bytes(f"table {table}", 64), kind="stable")[:_KEY_BITS]
        masks = (np.uint64(1) << positions.astype(np.uint64)).reshape(HASH_BITS // 64, -1).sum(axis=1)
        yield (arrays.signs & masks).sum(axis=1, dtype=np.uint64)


def _compare_hashes(first: _HashArrays, first_rows: Indices, second: _HashArrays, second_rows: Indices) -> NDArray:
    """Return whether each pair of rows is a pair of near-duplicates."""
    distances = np.bitwise_count(first.signs[first_rows] ^ second.signs[second_rows]).sum(axis=1)
    color_distances = np.abs(first.colors[first_rows] - second.colors[second_rows]).max(axis=1)
    both_have_colors = first.has_colors[first_rows] & second.has_colors[second_rows]
    return (distances <= MAX_HAMMING_DISTANCE) & (~both_have_colors | (color_distances <= MAX_COLOR_DISTANCE))


def _merge_groups(roots: Indices, first: Indices, second: Indices) -> Indices:
    """Return `roots`, the lowest index in each element's group, after uniting the groups of each pair of indices."""
    while (roots[first] != roots[second]).any():
        np.minimum.at(roots, np.maximum(roots[first], roots[second]), np.minimum(roots[first], roots[second]))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots
