"""Scripts that are written without spaces, whose tokens are single characters."""

import regex

# Line-break class SA is Thai, Lao, Khmer, Burmese and the Tai scripts. The kana length marks have no single script.
_LETTER = (
    r"[[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Javanese}\p{Balinese}\p{Line_Break=SA}"
    r"\u3006\u30fc\uff70\uff9e\uff9f]&&[\p{L}\p{Nl}]]"
)
_CHARACTER = regex.compile(rf"{_LETTER}\p{{M}}*", regex.VERSION1)
_WIDE_PUNCTUATION = regex.compile(r"[[\u3001\u3002\u30fb\uff01-\uff65]&&[\p{P}\p{S}]]", regex.VERSION1)


def insert_spaces(text: str) -> str:
    """Return `text` with spaces around each letter of an unspaced script, together with its combining marks."""
    return _CHARACTER.sub(r" \g<0> ", text)


def is_unspaced(token: str) -> bool:
    """Return whether `token` is one letter of an unspaced script, or a full-width punctuation mark."""
    return bool(_CHARACTER.fullmatch(token) or _WIDE_PUNCTUATION.fullmatch(token))
