"""Converts captions to coco-caption's lowercase tokens, and tokens back to readable text.

nltk's Treebank rules split fused words ("cannot", "gonna") and name the brackets. Token boundaries come from
`lexicon`, because nltk's own cascade of substitutions disagrees with coco-caption on periods, slashes and symbols.

The output differs from coco-caption's only for non-English text: accents are composed (NFC), joiners stay inside words,
and scripts without spaces are split into characters.
"""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

from captioner.text.lexicon import SOFT_HYPHEN, TOKEN_PATTERNS, mask_characters
from captioner.text.scripts import insert_spaces, is_unspaced

# Replaces the space inside a token, such as "2 1/2".
_INNER_SPACE = "\u00a0"
# No pattern looks further ahead than this, which keeps the time linear in the length of any text.
_MAX_TOKEN_LENGTH = 500
_PUNCTUATION = frozenset(["", ".", ",", ";", ":", "?", "!", "-", "'", "''", "`", "``"])
_QUOTES = str.maketrans(
    dict.fromkeys("\u2018\u201b\u2039", "`")
    | dict.fromkeys("\u2019\u203a", "'")
    | dict.fromkeys("\u201c\u00ab", "``")
    | dict.fromkeys('"\u201d\u00bb', "''")
)
_SYMBOLS = (
    {"£": "#", "¢": "cents", "¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
    | dict.fromkeys("€¤₠", "$")
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2015\u2026", "")
)
# Matches where a token may depend on the text after a space: "2 1/2", "No. 5", "<a href>", "plan B. The".
_NEEDS_CONTEXT = re.compile(r"[\d.)<](?:(?<=<)|\s\d|(?<=[A-Za-z]\.)(?<![A-Za-z]{2}\.)(?:\s|$))")
_NOT_SPACE = re.compile(r"\S")

_JOINS_LEFT = re.compile(r"'(?:[smd]|re|ve|ll)|n't|-r[rsc]b-|[%°]|[?!]+|[\u060c\u061b\u061f\u06d4\u0964\u0965]")
_JOINS_RIGHT = frozenset(["-lrb-", "-lsb-", "-lcb-", "$", "#", "y'", "d'", "l'", "j'", "'t", "¿", "¡"])
# The number of preceding tokens that a spelling can affect: a telephone number has up to four parts.
_CONTEXT_TOKEN_COUNT = 3


class _TreebankRules(NamedTuple):
    fused_word_pattern: re.Pattern[str]
    bracket_names: dict[str, str]


@cache
def _load_treebank_rules() -> _TreebankRules:
    # Importing nltk takes longer than many commands that never tokenize.
    from nltk.tokenize.destructive import MacIntyreContractions, NLTKWordTokenizer

    fused = "|".join(pattern.removeprefix("(?i)") for pattern in MacIntyreContractions.CONTRACTIONS2)
    names = NLTKWordTokenizer().tokenize("( ) [ ] { }", convert_parentheses=True)
    return _TreebankRules(re.compile(fused), dict(zip("()[]{}", map(str.lower, names), strict=True)))


@cache
def _compile_patterns() -> list[tuple[str, re.Pattern[str]]]:
    return [(kind, re.compile(pattern)) for kind, pattern in TOKEN_PATTERNS]


def tokenize(text: str) -> list[str]:
    """Return the lowercase tokens of `text`, without punctuation.

    For example, "The man's dog (wet)." gives `the man 's dog -lrb- wet -rrb-`.
    """
    if not text.isascii():
        # `str.lower` would turn the Turkish dotted capital I into an i followed by a combining dot.
        text = insert_spaces(unicodedata.normalize("NFC", text).replace("\u0130", "I"))
    if _NEEDS_CONTEXT.search(text):
        return list(_scan_tokens(text, terminator="\n"))
    return list(chain.from_iterable(map(_tokenize_piece, text.split())))


@lru_cache(maxsize=1 << 17)
def _tokenize_piece(piece: str) -> tuple[str, ...]:
    """Return the tokens of the whitespace-free `piece`. A corpus has few distinct pieces, so most calls are cached."""
    if piece.isalpha():
        return _split_fused_word(piece.lower())
    return tuple(_scan_tokens(piece, terminator=" "))


def _split_fused_word(word: str) -> tuple[str, ...]:
    match = _load_treebank_rules().fused_word_pattern.match(word + " ")
    return tuple(filter(None, match.groups())) if match and match.end() == len(word) else (word,)


def _scan_tokens(text: str, terminator: str) -> Iterator[str]:
    text = text.replace(SOFT_HYPHEN, "")
    masked = mask_characters(text) + terminator
    position = 0
    while non_space := _NOT_SPACE.search(masked, position):
        start = non_space.start()
        matches = (
            (kind, pattern.match(masked, start, start + _MAX_TOKEN_LENGTH)) for kind, pattern in _compile_patterns()
        )
        kind, match = max(((kind, match) for kind, match in matches if match), key=lambda pair: pair[1].end())
        position = match.start("after") if match.lastgroup == "after" else match.end()
        yield from (
            token for token in _normalize_token(kind, text[start:position].lower()) if token not in _PUNCTUATION
        )


def _normalize_token(kind: str, token: str) -> Sequence[str]:
    match kind:
        case "word":
            return _split_fused_word(token)
        case "clitic" | "quote":
            return [token.translate(_QUOTES)]
        case "entity":
            return _tokenize_piece(html.unescape(token))
        case "verbatim":
            return [token]
        case "dropped":
            return []
    brackets = _load_treebank_rules().bracket_names
    if token in brackets:
        return [brackets[token]]
    token = token.replace("&amp;", "&").replace("(", brackets["("]).replace(")", brackets[")"])
    return [_SYMBOLS.get(token, _INNER_SPACE.join(token.split()))]


def normalize_characters(text: str) -> str:
    """Return `text` with each character case-folded, or replaced as it is in a token: "(" gives "-lrb-"."""
    replacements = _load_treebank_rules().bracket_names | _SYMBOLS | {"\u0130": "i"}
    # A dash or an ellipsis is dropped as a token, but kept inside one.
    replacements = {key: value or key for key, value in replacements.items()} | {SOFT_HYPHEN: ""}
    return "".join(replacements.get(character, character.casefold()) for character in text).translate(_QUOTES)


@lru_cache(maxsize=1 << 17)
def is_attached(previous: str, token: str) -> bool:
    """Return whether `token` is usually written directly after the token `previous`, without a space."""
    return previous in _JOINS_RIGHT or bool(_JOINS_LEFT.fullmatch(token)) or is_unspaced(previous) or is_unspaced(token)


def detokenize(tokens: Sequence[str]) -> str:
    """Return readable text that `tokenize` converts back to `tokens`.

    For example, `man 's -lrb- wet -rrb-` gives "man's (wet)".
    """
    pieces: list[str] = []
    unspaced = [is_unspaced(token) for token in tokens]
    # A number or a Latin word in a Chinese sentence has no spaces, and a Chinese word in an English one keeps them.
    combine_flags = any if 2 * sum(unspaced) > len(tokens) else all
    for index, token in enumerate(tokens):
        recent = tokens[max(index - _CONTEXT_TOKEN_COUNT, 0) : index]
        prefix = "".join(pieces[-2 * _CONTEXT_TOKEN_COUNT :])
        next_token = tokens[index + 1] if index + 1 < len(tokens) else ""
        expected = [*recent, token, *tokenize(next_token)]
        omit_space = index > 0 and combine_flags(unspaced[index - 1 : index + 1])
        spellings = _list_spellings(token, recent[-1] if recent else "", omit_space)
        valid = (text for text in spellings if tokenize(f"{prefix}{text} {next_token}")[-len(expected) :] == expected)
        pieces.append(next(valid, f" {spellings[0].lstrip()}"))
    return "".join(pieces).lstrip()


def _list_spellings(token: str, previous: str, omit_space: bool) -> list[str]:
    """Return the spellings of `token` after `previous`, each with any leading space, the most readable first."""
    word = token.replace(_INNER_SPACE, " ")
    for bracket, name in _load_treebank_rules().bracket_names.items():
        word = word.replace(name, bracket)
    # Some spellings remain one token only with capitals ("AT&T", "Wash.") or before a comma ("oz.,").
    spellings = [word, word.capitalize(), word.upper(), f"{word},", f"{word.upper()},", token]
    is_fused = previous != "can" and _split_fused_word(previous + token) == (previous, token)
    has_no_space = omit_space or is_fused or previous in _JOINS_RIGHT or _JOINS_LEFT.fullmatch(token)
    return [space + spelling for space in (["", " "] if has_no_space else [" "]) for spelling in spellings]
