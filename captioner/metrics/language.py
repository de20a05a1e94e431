"""Metrics for what n-gram overlap does not show: repeated, copied, truncated and generic captions."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

from captioner.storage.json_files import parse_json
from captioner.text.tokenizer import tokenize

# Words that often end a complete sentence as adverbs or pronouns ("jumps up", "walks by", "behind her") are omitted.
# "in" and "on" can end one too ("looks on"), but truncated captions end in them too often to omit them.
_BAD_ENDINGS_BY_CLASS = {
    "determiners": "a an the his its their my your our",
    "prepositions": "against among at atop beside between during for from in into near of on onto to toward towards "
    "upon with",
    "conjunctions": "and as because but or than that which while whilst who whose",
    "copulas": "am are is was were",
}
BAD_ENDINGS = frozenset(word for words in _BAD_ENDINGS_BY_CLASS.values() for word in words.split())
ARTICLES = frozenset(("a", "an", "the"))
RARE_WORD_FRACTION = 0.1
_HASH_BYTES = 8


@dataclass(frozen=True)
class TrainingText:
    """A summary of the training captions: the `counts` of their words, and the 64-bit `hashes` of the captions."""

    counts: Counter[str]
    hashes: frozenset[str]

    @classmethod
    def from_captions(cls, captions: Sequence[Sequence[str]]) -> Self:
        """Return the summary of the tokenized `captions`."""
        return cls(Counter(chain.from_iterable(captions)), frozenset(map(_hash_caption, captions)))

    @classmethod
    def from_serialized(cls, serialized: Mapping[str, str]) -> Self:
        """Return the summary whose `serialized` form is given."""
        counts = parse_json(serialized["counts"], "The checkpoint's text.counts")
        return cls(Counter(counts), frozenset(serialized["hashes"].split()))

    @cached_property
    def serialized(self) -> dict[str, str]:
        """The stored form: two strings, because `torch.load(weights_only=True)` unpickles item by item in Python."""
        return {"counts": json.dumps(self.counts, sort_keys=True), "hashes": " ".join(sorted(self.hashes))}

    @cached_property
    def rare_words(self) -> frozenset[str]:
        """The least frequent words that together make up at most `RARE_WORD_FRACTION` of the text.

        Unlike a count threshold, a fraction has the same meaning for a data set of any size. Equally frequent words
        are either all included or all excluded.
        """
        remaining_count, max_count = RARE_WORD_FRACTION * self.counts.total(), 0
        for count, word_count in sorted(Counter(self.counts.values()).items()):
            remaining_count -= count * word_count
            if remaining_count < 0:
                break
            max_count = count
        return frozenset(word for word, count in self.counts.items() if count <= max_count)

    def __or__(self, other: "TrainingText") -> "TrainingText":
        """Return the union. A word keeps its larger count, so a second stage on the same captions changes nothing."""
        return TrainingText(self.counts | other.counts, self.hashes | other.hashes)

    def contains_caption(self, words: Sequence[str]) -> bool:
        """Return whether the tokenized caption `words` is a training caption."""
        return _hash_caption(words) in self.hashes


def has_bad_ending(words: Sequence[str]) -> bool:
    """Return whether the tokenized English caption `words` is empty, or ends in a word that needs a continuation."""
    return not words or words[-1] in BAD_ENDINGS


def compute_language_scores(
    predictions: Sequence[str], references: Sequence[Sequence[str]], training_text: TrainingText | None = None
) -> dict[str, float]:
    """Return `distinct`, `bad_endings`, `novel` and `rare_word_recall`, as fractions from 0 to 1.

    The captions are raw text, and `references[i]` belongs to the image that `predictions[i]` describes. The last two
    scores need `training_text`. `rare_word_recall` is omitted if no reference has a rare word.
    """
    captions = [tokenize(text) for text in predictions]
    scores = {
        "distinct": len(set(map(tuple, captions))) / len(captions),
        "bad_endings": sum(map(has_bad_ending, captions)) / len(captions),
    }
    if training_text is None:
        return scores
    scores["novel"] = sum(not training_text.contains_caption(words) for words in captions) / len(captions)
    recalled_count = rare_count = 0
    for words, texts in zip(captions, references, strict=True):
        rare_words = {word for text in texts for word in tokenize(text)} & training_text.rare_words
        recalled_count += len(rare_words.intersection(words))
        rare_count += len(rare_words)
    if rare_count:
        scores["rare_word_recall"] = recalled_count / rare_count
    return scores


def _hash_caption(words: Sequence[str]) -> str:
    text = " ".join(words).encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=_HASH_BYTES).hexdigest()
