"""A word vocabulary that preserves capitals and punctuation.

Its word tokens are the scorer's lowercase words, so "Dog" and "dog" share an id and an embedding. Each word has a
default spelling ("Paris"), which is capitalized at the start of a sentence, and two words have a default separator.
*Format tokens* encode whatever differs from those defaults:

    "In Paris, a DOG runs."  ->  in  paris  <separator ", ">  a  dog  <spelling upper>  runs  <separator ". ">

Removing the format tokens therefore gives the ids of the lowercase words, which is what an aligner reads.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from captioner.text.tokenizer import detokenize, is_attached
from captioner.text.vocabulary import END, SPECIAL_TOKENS, Vocabulary, remove_special_tokens, split_words
from captioner.text.word_spans import find_word_spans, normalize_text

# The prefixes of format tokens. No word contains a space.
_SEPARATOR, _SPELLING = "separator ", "spelling "
_MAX_WHOLE_SEPARATORS = 64  # the less frequent ones are encoded in pieces
_SENTENCE_END = re.compile(r"[.!?]\S* ")


class _Segment(NamedTuple):
    """A `word`, its `spelling` in a caption, and the text that precedes it. The last segment has no word."""

    separator: str | None  # None if it is the default
    word: str
    spelling: str
    starts_sentence: bool


class CasedVocabulary(Vocabulary):
    """Assigns ids from 4 upwards to `tokens`, which are words and format tokens.

    `spellings` maps a word to its default spelling, followed by those that no change of case gives ("iPod", "IPod").
    An absent word is its own spelling. With `capitalizes`, a sentence starts with a capital by default.
    """

    cased = scores_words = True

    def __init__(self, tokens: Sequence[str], spellings: Mapping[str, Sequence[str]], capitalizes: bool) -> None:
        super().__init__(tokens)
        self.words = [token for token in tokens if " " not in token]
        self.format_ids = frozenset(index for token, index in self._ids.items() if " " in token)
        self.spellings = {word: list(word_spellings) for word, word_spellings in spellings.items()}
        self.capitalizes = capitalizes
        separators = {token.removeprefix(_SEPARATOR) for token in tokens if token.startswith(_SEPARATOR)} - {""}
        longest_first = sorted(separators | {" "}, key=len, reverse=True)
        self._separator_pattern = re.compile("|".join(map(re.escape, longest_first)))

    @staticmethod
    def from_texts(texts: Iterable[str], words: Sequence[str], source: Vocabulary | None = None) -> "CasedVocabulary":
        """Return the vocabulary of `words`, with the spellings and the punctuation of the training captions `texts`.

        The tokens of `source`, which this vocabulary extends, keep their ids and their meanings.
        """
        segment_counts = Counter(segment for text in texts for segment in _split_segments(text))
        separator_counts: Counter[str] = Counter()
        for segment, count in segment_counts.items():
            if segment.separator is not None:
                separator_counts[segment.separator] += count
        known_words = frozenset(words)
        word_segments = {segment: count for segment, count in segment_counts.items() if segment.word in known_words}
        spellings, capitalizes = _choose_default_spellings(word_segments, words), _has_capitals(word_segments)
        if isinstance(source, CasedVocabulary):
            spellings |= {word: list(source.spellings.get(word, [word])) for word in source.words}
            capitalizes = source.capitalizes
        spelling_tokens = set()
        for _, word, spelling, starts_sentence in sorted(word_segments, key=lambda segment: segment.spelling):
            if spelling != _apply_sentence_case(spellings[word][0], capitalizes and starts_sentence):
                if spelling not in _list_alternatives(spellings[word]).values():
                    spellings[word].append(spelling)
                spelling_tokens.add(_find_spelling_token(spellings[word], spelling))
        separators = sorted(separator_counts, key=lambda separator: (-separator_counts[separator], separator))
        whole = separators[:_MAX_WHOLE_SEPARATORS] + [""] * ("" in separator_counts)
        pieces = sorted(set("".join(separators[_MAX_WHOLE_SEPARATORS:])))
        tokens = [
            *(source.tokens if source else ()),
            *words,
            *(_SEPARATOR + separator for separator in (*whole, *pieces)),
            *sorted(spelling_tokens),
        ]
        spellings = {word: options for word, options in spellings.items() if options != [word]}
        return CasedVocabulary(list(dict.fromkeys(tokens)), spellings, capitalizes)

    def to_serialized(self) -> Any:
        return {"tokens": self.tokens, "spellings": self.spellings, "capitalizes": self.capitalizes}

    def has_same_tokens(self, other: Vocabulary) -> bool:
        return bool(self.to_serialized() == other.to_serialized())

    def decode(self, ids: Iterable[int]) -> list[str]:
        return super().decode(self.remove_format_tokens(ids))

    def encode_text(self, text: str, unknown_ids: dict[str, int] | None = None) -> list[int]:
        """Return the ids of `text`, followed by END. Punctuation or a spelling that has no token is omitted."""
        segments, ids = list(_split_segments(text)), list[int]()
        word_ids = self.encode([segment.word for segment in segments[:-1]], unknown_ids)
        for (separator, word, spelling, starts_sentence), word_id in zip(segments, word_ids, strict=True):
            if separator is not None:
                ids += self._encode_separator(separator)
            ids.append(word_id)
            if word_id != END and word in self and spelling != self._spell_word(word, starts_sentence):
                token = _find_spelling_token(self.spellings.get(word, [word]), spelling)
                ids += [self._ids[token]] if token in self else []
        return ids

    def decode_text(self, ids: Iterable[int]) -> str:
        pieces: list[str] = []  # a separator, then the spelling of a word, and so on
        separator, word = None, ""
        for index in remove_special_tokens(ids):
            token = self.tokens[index - len(SPECIAL_TOKENS)]
            if token.startswith(_SEPARATOR):
                separator = (separator or "") + token.removeprefix(_SEPARATOR)
            elif not token.startswith(_SPELLING):
                separator = _get_default_separator(word, token) if separator is None else separator
                pieces += [separator, self._spell_word(token, _starts_sentence(word, separator))]
                separator, word = None, token
            elif word:
                alternatives = _list_alternatives(self.spellings.get(word, [word]))
                pieces[-1] = alternatives.get(token.removeprefix(_SPELLING), pieces[-1])
        return " ".join("".join([*pieces, separator or ""]).split())

    def decode_phrase(self, ids: Iterable[int]) -> str:
        words, pieces = self.decode(ids), list[str]()
        for previous, word in zip(["", *words], words, strict=False):
            pieces += [_get_default_separator(previous, word), self._spell_word(word, starts_sentence=False)]
        return "".join(pieces).strip()

    def assign_words(self, text: str) -> list[int]:
        word_indices = itertools.count()
        return [-1 if index in self.format_ids else next(word_indices) for index in self.encode_text(text)[:-1]]

    def _spell_word(self, word: str, starts_sentence: bool) -> str:
        spelling = self.spellings[word][0] if word in self.spellings else word
        return _apply_sentence_case(spelling, self.capitalizes and starts_sentence)

    def _encode_separator(self, separator: str) -> list[int]:
        pieces = [separator] if _SEPARATOR + separator in self else self._separator_pattern.findall(separator)
        if pieces != [separator] and not "".join(pieces).strip():  # only the spaces around unknown punctuation are left
            return []
        return [self._ids[_SEPARATOR + piece] for piece in pieces if _SEPARATOR + piece in self]


def _split_segments(text: str) -> Iterator[_Segment]:
    """Yield the segments of `text`, padded with a space at each end so that a final ". " is an ordinary separator."""
    words, text = split_words(text), normalize_text(text)
    spans = find_word_spans(text, words)
    previous, previous_end = "", 0
    for word, (start, end) in zip([*words, ""], [*spans, (len(text), len(text))], strict=True):
        separator = " " * (not previous) + text[previous_end:start] + " " * (not word)
        is_default = separator == _get_default_separator(previous, word) or not text
        yield _Segment(None if is_default else separator, word, text[start:end], _starts_sentence(previous, separator))
        previous, previous_end = word, end


def _get_default_separator(previous: str, word: str) -> str:
    return "" if previous and word and is_attached(previous, word) else " "


def _starts_sentence(previous: str, separator: str) -> bool:
    return not previous or (separator != " " and _SENTENCE_END.search(separator) is not None)


def _capitalize(spelling: str) -> str:
    return spelling[:1].upper() + spelling[1:]


def _apply_sentence_case(spelling: str, needs_capital: bool) -> str:
    return _capitalize(spelling) if needs_capital and spelling.islower() else spelling


def _list_alternatives(spellings: Sequence[str]) -> dict[str, str]:
    """Return the spelling that each spelling token selects, by its name, for a word with these `spellings`."""
    lower = spellings[0].lower()
    cases = {"lower": lower, "capital": _capitalize(lower), "upper": spellings[0].upper()}
    return cases | {str(index): spelling for index, spelling in enumerate(spellings) if index}


def _find_spelling_token(spellings: Sequence[str], spelling: str) -> str:
    """Return the token that selects `spelling` for a word with these `spellings`, or "" if there is none."""
    return next((_SPELLING + name for name, text in _list_alternatives(spellings).items() if text == spelling), "")


def _choose_default_spellings(counts: Mapping[_Segment, int], words: Sequence[str]) -> dict[str, list[str]]:
    """Return each word's most frequent spelling in `counts`, ignoring the capital at the start of a sentence."""
    counts_by_word: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (_, word, spelling, starts_sentence), count in counts.items():
        if not (starts_sentence and spelling == _capitalize(word) != word):
            counts_by_word[word][spelling] += count
    spellings = {word: [word if word.isalpha() else detokenize([word]).lower()] for word in words}
    for word, options in counts_by_word.items():
        spellings[word] = [max(sorted(options), key=options.__getitem__)]
    return spellings


def _has_capitals(counts: Mapping[_Segment, int]) -> bool:
    """Return whether more sentences in `counts` start with a capital than with a lowercase letter."""
    initials = ((segment.spelling[:1], count) for segment, count in counts.items() if segment.starts_sentence)
    return sum(count * (initial.isupper() - initial.islower()) for initial, count in initials) > 0
