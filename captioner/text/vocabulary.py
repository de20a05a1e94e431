"""Maps text to token ids, which stand for words or for a language model's subwords."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

from captioner.errors import UserError
from captioner.storage.files import read_text
from captioner.storage.json_files import read_json
from captioner.text.tokenizer import detokenize, tokenize
from captioner.text.word_spans import find_word_spans, normalize_text

PAD, START, END, UNKNOWN = range(4)
SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unknown>")
_DEFAULT_MIN_COUNT = 5
# Coverage is the fraction of word occurrences in the training captions that are in the vocabulary.
_TARGET_COVERAGE, _MIN_COVERAGE = 0.95, 0.5
# Added to a language model's config. A checkpoint without this key was trained on the output layer's unscaled logits.
OUTPUT_HEAD_KEY = "captioner_output_head"
# Optional in that config: the text that is tokenized before a caption. After the default, a space, the first word has
# the same tokens as it has anywhere else.
CAPTION_PREFIX_KEY = "captioner_caption_prefix"
_PARTIAL_CHARACTER = "\ufffd"  # what a tokenizer decodes an incomplete UTF-8 sequence to
_FORMAT_1_OPTIONS: dict[str, Any] = {"cased": False, "scores_words": False}  # for a stored one that lacks them

log = logging.getLogger(__name__)


def split_words(text: str) -> list[str]:
    """Return the tokens of `text`, splitting any that contains a space ("2 1/2"), as BLEU and CIDEr do."""
    tokens = tokenize(text)
    words = " ".join(tokens).split()
    return tokens if words == tokens else words  # `tokens` holds shared strings, which saves memory on a large corpus


def remove_special_tokens(ids: Iterable[int]) -> list[int]:
    """Return `ids` without PAD, START, END and UNKNOWN."""
    return [index for index in ids if index >= len(SPECIAL_TOKENS)]


class Vocabulary:
    """Assigns ids from 4 upwards to `words`. Ids 0 to 3 are the special tokens, which no caption text encodes to.

    `encode_text` and `decode_text` convert between captions and ids. `encode` and `decode` do so for the scorer's
    lowercase words, which `split_words` returns.

    Attributes:
        tokens: The token of each id from 4 upwards.
        words: The `tokens` that are not format tokens.
        format_ids: The ids of the format tokens, which only encode punctuation or a spelling. An aligner skips them.
        cased: Whether captions keep their capitals and punctuation.
        scores_words: Whether CIDEr-D compares the words of the decoded text, instead of the ids.
    """

    format_ids: frozenset[int] = frozenset()
    cased = scores_words = False

    def __init__(self, words: Sequence[str]) -> None:
        self.tokens = self.words = list(words)
        self._ids = {token: index for index, token in enumerate(self.tokens, start=len(SPECIAL_TOKENS))}

    @staticmethod
    def from_captions(
        captions: Iterable[Sequence[str]],
        min_count: int | None,
        auto_min_count: int = _DEFAULT_MIN_COUNT,
        inherited_words: Sequence[str] = (),
    ) -> "Vocabulary":
        """Return `inherited_words`, then the other words that occur `min_count` times or more, most frequent first.

        `captions` must be training captions only. If `min_count` is None it is `auto_min_count`, or lower where the
        captions are so few that over 5% of their word occurrences would be unknown.
        """
        counts = Counter(chain.from_iterable(captions))
        if not counts:
            raise UserError("The training captions contain no words. Check which file or column they are read from.")
        inherited = frozenset(inherited_words)

        def compute_coverage(threshold: int, known: frozenset[str] = frozenset()) -> float:
            return sum(count for word, count in counts.items() if count >= threshold or word in known) / counts.total()

        if min_count is None:
            # Inherited words do not raise the threshold, so a word that a new run would learn is always added.
            thresholds = sorted({auto_min_count, *(n for n in counts.values() if n < auto_min_count)}, reverse=True)
            min_count = next(threshold for threshold in thresholds if compute_coverage(threshold) >= _TARGET_COVERAGE)
        elif (coverage := compute_coverage(min_count, inherited)) < _TARGET_COVERAGE:
            message = (
                f"With vocabulary.min_count={min_count}, {1 - coverage:.0%} of the words in the training captions are "
                "unknown. Lower vocabulary.min_count, as far as 1, or add data."
            )
            if coverage < _MIN_COVERAGE:
                raise UserError(message)
            log.warning(message)
        new_words = (word for word in counts if counts[word] >= min_count and word not in inherited)
        return Vocabulary([*inherited_words, *sorted(new_words, key=lambda word: (-counts[word], word))])

    @staticmethod
    def from_serialized(content: Any) -> "Vocabulary":
        """Return the vocabulary whose `to_serialized` gave `content`."""
        from captioner.text.cased import CasedVocabulary

        if not isinstance(content, dict):
            return Vocabulary(content)
        if "spellings" in content:
            return CasedVocabulary(**content)
        return SubwordVocabulary(**_FORMAT_1_OPTIONS | content)

    def to_serialized(self) -> Any:
        """Return the JSON-serializable form that checkpoints and exports store."""
        return self.words

    def has_same_tokens(self, other: "Vocabulary") -> bool:
        """Return whether every sequence of ids has the same text in `other`."""
        return self.tokens == other.tokens and self.cased == other.cased

    def __len__(self) -> int:
        return len(SPECIAL_TOKENS) + len(self.tokens)

    def __contains__(self, word: str) -> bool:
        return word in self._ids

    def encode(self, words: Sequence[str], unknown_ids: dict[str, int] | None = None) -> list[int]:
        """Return the ids of `words`, followed by END.

        An out-of-vocabulary word is UNKNOWN. If `unknown_ids` is passed, it instead gets a distinct id of `len(self)`
        or more, which is recorded there.
        """
        if unknown_ids is None:
            return [*map(self._ids.get, words, repeat(UNKNOWN)), END]
        ids = (self._ids.get(word) or unknown_ids.setdefault(word, len(self) + len(unknown_ids)) for word in words)
        return [*ids, END]

    def decode(self, ids: Iterable[int]) -> list[str]:
        """Return the words of `ids`, omitting the special tokens."""
        return [self.tokens[index - len(SPECIAL_TOKENS)] for index in remove_special_tokens(ids)]

    def encode_text(self, text: str, unknown_ids: dict[str, int] | None = None) -> list[int]:
        """Return the ids of the raw caption `text`, followed by END. `unknown_ids` is as in `encode`."""
        return self.encode(split_words(text), unknown_ids)

    def decode_text(self, ids: Iterable[int]) -> str:
        """Return the caption that `ids` encode, omitting the special tokens."""
        return detokenize(self.decode(ids))

    def decode_phrase(self, ids: Iterable[int]) -> str:
        """Return the text of `ids` as part of a sentence: without format tokens, and with no capital added."""
        return self.decode_text(ids)

    def assign_words(self, text: str) -> list[int]:
        """Return, for each id of `encode_text(text)` before END, its index in `split_words(text)`, or -1 if none."""
        words = split_words(text)
        ends = [len(self.encode(words[: index + 1])) - 1 for index in range(len(words))]
        indices = (bisect_right(ends, position) for position in range(len(self.encode(words)) - 1))
        return [index if index < len(words) else -1 for index in indices]

    def get_scored_tokens(self, ids: Iterable[int]) -> list[int] | list[str]:
        """Return the tokens of the generated `ids` that CIDEr-D compares, without the special tokens."""
        return split_words(self.decode_text(ids)) if self.scores_words else remove_special_tokens(ids)

    def list_scored_tokens(self) -> Sequence[int] | Sequence[str]:
        """Return every result of `get_scored_tokens` for a single id. The vocabulary itself reveals them all."""
        return self.words if self.scores_words else range(len(self))

    def list_word_ids(self) -> list[int]:
        """Return, for each id, the lowest id with the same text apart from case, or PAD if it is no part of a word."""
        return [PAD if index < len(SPECIAL_TOKENS) or index in self.format_ids else index for index in range(len(self))]

    def remove_format_tokens(self, ids: Iterable[int]) -> list[int]:
        """Return `ids` without those in `format_ids`."""
        return [index for index in ids if index not in self.format_ids]

    def build_format_mask(self) -> list[bool] | None:
        """Return whether each id is in `format_ids`, or None if none is."""
        return [index in self.format_ids for index in range(len(self))] if self.format_ids else None


class SubwordVocabulary(Vocabulary):
    """A language model's tokens, with their ids offset by the number of special tokens.

    `tokenizer` is the text of the model's tokenizer.json, and `architecture` is its config. `eos_token_id` is in the
    model's own numbering. `suppressed_ids` are the offset ids of all special tokens, which the model must not emit.

    With `cased` the tokenizer reads the raw caption, and otherwise its lowercase words. `scores_words` is False only
    in a checkpoint whose document frequencies count subword ids.
    """

    def __init__(
        self, tokenizer: str, architecture: dict[str, Any], cased: bool = False, scores_words: bool = True
    ) -> None:
        from tokenizers import Tokenizer

        self.tokenizer_json, self.architecture = tokenizer, architecture
        self.cased, self.scores_words = cased, scores_words
        self.text_prefix: str = architecture.get(CAPTION_PREFIX_KEY, " ")
        self.tokenizer = Tokenizer.from_str(tokenizer)
        self.tokenizer.encode_special_tokens = True  # a special token's spelling in a caption is ordinary text
        super().__init__([self.tokenizer.id_to_token(index) or "" for index in range(self.tokenizer.get_vocab_size())])
        eos = architecture.get("eos_token_id")
        if eos is None:
            raise UserError("This language model has no end-of-text token. Set generator.name to a causal model.")
        self.eos_token_id: int = eos[0] if isinstance(eos, list) else eos
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        special_ids = {self.eos_token_id, *(index for index, token in added_tokens.items() if token.special)}
        self.suppressed_ids = [*range(len(SPECIAL_TOKENS)), *(len(SPECIAL_TOKENS) + index for index in special_ids)]

    @staticmethod
    def from_pretrained(directory: Path) -> "SubwordVocabulary":
        """Return the vocabulary of the language model in `directory`."""
        return SubwordVocabulary(
            read_text(directory / "tokenizer.json"), {**read_json(directory / "config.json"), OUTPUT_HEAD_KEY: True}
        )

    def describes_same_model(self, other: "SubwordVocabulary") -> bool:
        """Return whether `other` has the same tokens and the same architecture."""
        first, second = ({**vocabulary.architecture, OUTPUT_HEAD_KEY: None} for vocabulary in (self, other))
        return self.words == other.words and first == second

    def with_casing(self, cased: bool) -> Self:
        """Return a copy of this vocabulary in which `cased` has that value."""
        vocabulary = copy(self)
        vocabulary.cased, vocabulary.scores_words = cased, self.scores_words or cased
        return vocabulary

    def to_serialized(self) -> Any:
        options = {"cased": self.cased, "scores_words": self.scores_words}
        return {"tokenizer": self.tokenizer_json, "architecture": self.architecture, **options}

    def encode(self, words: Sequence[str], unknown_ids: dict[str, int] | None = None) -> list[int]:
        return self._encode_verbatim(detokenize(words))

    def decode(self, ids: Iterable[int]) -> list[str]:
        return split_words(self._decode_verbatim(ids))

    def encode_text(self, text: str, unknown_ids: dict[str, int] | None = None) -> list[int]:
        return self._encode_verbatim(normalize_text(text)) if self.cased else super().encode_text(text)

    def decode_text(self, ids: Iterable[int]) -> str:
        if not self.cased:
            return super().decode_text(ids)
        return normalize_text(self._decode_verbatim(ids).replace(_PARTIAL_CHARACTER, ""))

    def assign_words(self, text: str) -> list[int]:
        if not self.cased:
            return super().assign_words(text)
        words, text, shift = split_words(text), normalize_text(text), len(self.text_prefix)
        spans = [(start + shift, end + shift) for start, end in find_word_spans(text, words)]
        ends, word_indices = [end for _, end in spans], []
        for start, end in self.tokenizer.encode(self.text_prefix + text, add_special_tokens=False).offsets:
            index = bisect_right(ends, start)
            word_indices.append(index if index < len(spans) and spans[index][0] < end else -1)
        return word_indices

    def get_scored_tokens(self, ids: Iterable[int]) -> list[int] | list[str]:
        return self.decode(ids) if self.scores_words and not self.cased else super().get_scored_tokens(ids)

    def list_scored_tokens(self) -> Sequence[int] | Sequence[str]:
        if not self.scores_words:
            return range(len(self))
        return sorted({word for text in self._token_texts for word in split_words(text)})

    def list_word_ids(self) -> list[int]:
        first_ids: dict[str, int] = {}
        word_ids = [PAD] * len(SPECIAL_TOKENS)
        for index, text in enumerate(self._token_texts, start=len(SPECIAL_TOKENS)):
            if _PARTIAL_CHARACTER in text:
                word_ids.append(index)
            else:
                word_ids.append(first_ids.setdefault(text.lower(), index) if any(map(str.isalnum, text)) else PAD)
        return word_ids

    @cached_property
    def _token_texts(self) -> list[str]:
        """The text of each token in mid-sentence. A tokenizer may strip the space before a text's first token."""
        indices = range(len(self.tokens))
        singles = self.tokenizer.decode_batch([[index] for index in indices])
        pairs = self.tokenizer.decode_batch([[index, index] for index in indices])
        return [pair.removeprefix(single) or single for single, pair in zip(singles, pairs, strict=True)]

    def _encode_verbatim(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(self.text_prefix + text, add_special_tokens=False).ids
        return [*(len(SPECIAL_TOKENS) + index for index in ids), END]

    def _decode_verbatim(self, ids: Iterable[int]) -> str:
        text: str = self.tokenizer.decode([index - len(SPECIAL_TOKENS) for index in remove_special_tokens(ids)])
        return text
