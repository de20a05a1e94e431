"""Encodes n-grams as integers, so that they are counted and matched once for all metrics."""

import zlib
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = Sequence[str] | Sequence[int]
Integers = NDArray[np.int64]

MAX_ORDER = 4
# Two ids are packed into one int64, so that pairs can be sorted and searched as scalars.
_ID_BITS = 32
_HASH_MULTIPLIER = 6364136223846793005  # any large odd number; products wrap around


class NgramCounts(NamedTuple):
    """A sparse (sentence, n-gram) count matrix for one n-gram order. Entries are sorted by sentence, then n-gram."""

    sentence_indices: Integers
    ngram_ids: Integers
    counts: Integers
    keys: Integers  # the packed (sentence index, n-gram id) pairs

    def get_counts(self, sentence_indices: Integers, ngram_ids: Integers) -> Integers:
        """Return the count of each (sentence index, n-gram id) pair, or 0 where the sentence lacks the n-gram."""
        return take_or_default(self.counts, find_sorted(self.keys, _pack_pairs(sentence_indices, ngram_ids)), 0)


class SentenceCounts(NamedTuple):
    """The length of each sentence in words, and the n-gram counts of each order from 1 to `MAX_ORDER`."""

    lengths: Integers
    ngram_counts: list[NgramCounts]


class NgramTable:
    """Assigns ids to the n-grams of `references`.

    An n-gram's key is a packed pair: the id of its first n - 1 words, and the id of its last word.
    """

    def __init__(self, references: Sequence[Tokens]) -> None:
        self._word_ids: dict[str | int, int] = {}
        self._ngram_keys = [np.empty(0, np.int64)] * MAX_ORDER
        self.reference_counts, self._word_ids, self._ngram_keys = self._encode_sentences(references)

    def get_size(self, order_index: int) -> int:
        """Return the references' number of distinct n-grams of order `order_index + 1`. Higher ids are unseen ones."""
        return len(self._ngram_keys[order_index])

    def compute_hashes(self, sentences: Sequence[Tokens] = ()) -> list[Integers]:
        """Return, for each order, the hash of each n-gram id in the references and in `count_ngrams(sentences)`.

        Unlike its id, an n-gram's hash is the same in every table.
        """
        _, word_ids, unseen_keys = self._encode_sentences(sentences)
        word_ids |= self._word_ids
        word_hashes = np.zeros(max(word_ids.values(), default=0) + 1, np.int64)
        word_hashes[list(word_ids.values())] = [zlib.crc32(str(word).encode()) for word in word_ids]
        hashes = [np.ones(1, np.int64)]
        for keys in map(np.concatenate, zip(self._ngram_keys, unseen_keys, strict=True)):
            prefix_ids, last_word_ids = _unpack_pairs(keys)
            hashes.append(hashes[-1][prefix_ids] * _HASH_MULTIPLIER + word_hashes[last_word_ids])
        return hashes[1:]

    def count_ngrams(self, sentences: Sequence[Tokens]) -> SentenceCounts:
        """Return the lengths and n-gram counts of `sentences`. The table is not modified."""
        return self._encode_sentences(sentences)[0]

    def _encode_sentences(
        self, sentences: Sequence[Tokens]
    ) -> tuple[SentenceCounts, dict[str | int, int], list[Integers]]:
        """Return the counts of `sentences`, their words' ids, and for each order the keys that the table lacks."""
        sentence_words = [_split_tokens(tokens) for tokens in sentences]
        lengths = np.fromiter(map(len, sentence_words), np.int64)
        words = list(chain.from_iterable(sentence_words))
        id_by_word = {
            word: self._word_ids.get(word, new_id)
            for new_id, word in enumerate(dict.fromkeys(words), len(self._word_ids))
        }
        word_ids = np.fromiter(map(id_by_word.__getitem__, words), np.int64)
        sentence_indices, offsets = expand_groups(lengths)

        ngram_counts, unseen_keys = [], []
        starts, ngram_ids = np.arange(len(word_ids)), np.zeros_like(word_ids)
        for order_index, known_keys in enumerate(self._ngram_keys):
            is_in_bounds = offsets[starts] + order_index < lengths[sentence_indices[starts]]
            starts = starts[is_in_bounds]
            keys = _pack_pairs(ngram_ids[is_in_bounds], word_ids[starts + order_index])
            ngram_ids = find_sorted(known_keys, keys)
            is_unseen = ngram_ids == len(known_keys)
            new_keys, new_ids = np.unique(keys[is_unseen], return_inverse=True)
            ngram_ids[is_unseen] += new_ids
            unseen_keys.append(new_keys)
            ngram_counts.append(count_pairs(sentence_indices[starts], ngram_ids))
        return SentenceCounts(lengths, ngram_counts), id_by_word, unseen_keys


def count_pairs(sentence_indices: Integers, ngram_ids: Integers) -> NgramCounts:
    """Return the number of occurrences of each distinct (sentence index, n-gram id) pair."""
    keys, counts = np.unique(_pack_pairs(sentence_indices, ngram_ids), return_counts=True)
    return NgramCounts(*_unpack_pairs(keys), counts, keys)


def compute_group_starts(sizes: Integers) -> Integers:
    """Return the start index of each group in the concatenation of groups with these `sizes`."""
    return np.cumsum(sizes) - sizes


def expand_groups(sizes: Integers) -> tuple[Integers, Integers]:
    """Return each element's group index and its offset in that group: `sizes` [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    group_indices = np.repeat(np.arange(len(sizes)), sizes)
    return group_indices, np.arange(len(group_indices)) - compute_group_starts(sizes)[group_indices]


def find_sorted(sorted_keys: Integers, keys: Integers) -> Integers:
    """Return the index of each of `keys` in `sorted_keys`, or `len(sorted_keys)` for an absent key."""
    indices = np.searchsorted(sorted_keys, keys)
    return np.where(take_or_default(sorted_keys, indices, -1) == keys, indices, len(sorted_keys))


def take_or_default(values: NDArray[Any], indices: Integers, default: int) -> Integers:
    """Return `values[indices]`, with `default` for an index past the end, in time independent of `len(values)`."""
    result, is_in_bounds = np.full(len(indices), default), indices < len(values)
    result[is_in_bounds] = values[indices[is_in_bounds]]
    return result


def _split_tokens(tokens: Any) -> Sequence[str | int]:
    """Split text tokens again at any whitespace, as coco-caption's BLEU and CIDEr do: "2 1/2" is two words."""
    return " ".join(tokens).split() if tokens and isinstance(tokens[0], str) else tokens


def _pack_pairs(high: Integers, low: Integers) -> Integers:
    return (high << _ID_BITS) | low


def _unpack_pairs(keys: Integers) -> tuple[Integers, Integers]:
    return keys >> _ID_BITS, keys & ((1 << _ID_BITS) - 1)
