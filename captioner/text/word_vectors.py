"""Reads word vectors from a GloVe or word2vec text file."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from captioner.errors import UserError


def read_word_vectors(path: Path, words: Sequence[str], width: int) -> dict[str, np.ndarray]:
    """Return the vector [`width`] of each of `words` that occurs in the file at `path`.

    An exact match takes precedence over an entry that differs only in capitalization.
    """
    requested = set(words)
    vectors: dict[str, np.ndarray] = {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((line_number, line) for line_number, line in enumerate(file, start=1) if line.strip())
            for index, (line_number, line) in enumerate(lines):
                word, _, rest = line.replace("\t", " ").partition(" ")
                if index == 0 and word.isdecimal() and rest.strip().isdecimal():
                    continue  # word2vec's header
                if word not in requested and (word.lower() not in requested or word.lower() in vectors):
                    continue
                fields = rest.split()
                if len(fields) > width and not _is_number(fields[0]):
                    continue  # GloVe has a few entries with spaces in them, such as "at name@domain.com"
                if len(fields) != width or not all(map(_is_number, fields)):
                    raise UserError(
                        f"{path}, line {line_number}: expected a word and {width} numbers; got {len(fields)} fields "
                        "after the word. Set model.word_width to the file's width, or fix the line."
                    )
                vectors[word.lower()] = np.array(fields, dtype=np.float32)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text. Decompress it, or convert a binary word2vec file to text."
        ) from error
    if not vectors:
        raise UserError(
            f"{path} has none of the vocabulary's words. Set model.word_vectors to a GloVe or word2vec text file."
        )
    return vectors


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
