"""Locates the scorer's lowercase words in the text that they were tokenized from."""

import html
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from captioner.text.tokenizer import normalize_characters

_UNIT = re.compile(r"&(?i:amp|lt|gt|quot|apos|nbsp|mdash|ndash);|.", re.DOTALL)  # an HTML entity, or one character
_REPLACED_ASCII = re.compile(r"[&`\"()\[\]{}]")


def normalize_text(text: str) -> str:
    """Return `text` with composed accents (NFC), single spaces, and no leading or trailing white space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def find_word_spans(text: str, words: Sequence[str]) -> list[tuple[int, int]]:
    """Return the start and end index in `text` of each of `words`, which are its tokens. The spans do not overlap.

    `text` must be a result of `normalize_text`. A word that cannot be located has an empty span.
    """
    offsets: Sequence[int]  # for each index of `folded`, the index in `text`
    if text.isascii() and not _REPLACED_ASCII.search(text):
        folded, offsets = text.lower(), range(len(text) + 1)
    else:
        units = [(match.start(), _fold_text(match[0])) for match in _UNIT.finditer(text)]
        folded = "".join(unit for _, unit in units)
        offsets = [*(start for start, unit in units for _ in unit), len(text)]
    spans, position = [], 0
    for word in map(_fold_text, words):
        if (start := folded.find(word, position)) < 0:
            start = position
        else:
            position = start + len(word)
        spans.append((offsets[start], offsets[position]))
    return spans


@lru_cache(maxsize=1 << 17)
def _fold_text(text: str) -> str:
    """Return a form of `text` that is the same for a token and for each of its spellings."""
    units = (html.unescape(unit.lower()) if len(unit) > 1 else unit for unit in _UNIT.findall(text))
    return normalize_characters("".join(units))
