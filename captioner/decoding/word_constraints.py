"""Applies a search's `min_length` and `block_ngrams` to words, in a vocabulary with capitals and punctuation."""

import math
from functools import cache

import torch
from torch import Tensor

from captioner.text.vocabulary import END, PAD


class WordConstraints:
    """`word_ids[v]` identifies the text of token v apart from its case. It is PAD if v is no part of a word.

    No operation reads a value from the device, so a search that uses them can be captured in a CUDA graph.
    """

    def __init__(self, word_ids: tuple[int, ...]) -> None:
        self._word_ids, self._tensors = word_ids, dict[torch.device, Tensor]()

    def mask_tokens(self, scores: Tensor, history: Tensor, min_length: int, max_length: int, ngram_size: int) -> None:
        """Set `scores` [B, K, V] to -inf, in place, for the tokens that may not follow `history` [B, K, t].

        No `ngram_size` consecutive words occur twice, unless it is 0, and a caption of at most `max_length` tokens has
        at least `min_length` words.
        """
        if scores.device not in self._tensors:
            self._tensors[scores.device] = torch.tensor(self._word_ids, device=scores.device)
        word_ids, length = self._tensors[scores.device], history.shape[-1]
        words = word_ids[history]
        missing_words = min_length - (words != PAD).sum(-1)
        must_continue = missing_words > 0
        if 0 < ngram_size <= length:
            words = words.gather(-1, (words != PAD).int().argsort(dim=-1, stable=True))  # with all padding on the left
            is_blocked = torch.zeros_like(scores, dtype=torch.bool)
            is_blocked.scatter_(-1, find_repeating_tokens(words, ngram_size), True)
            scores.masked_fill_(is_blocked.index_select(-1, word_ids) & (word_ids != PAD), -math.inf)
            # Blocking can exhaust a tiny vocabulary, and then the caption must end early.
            must_continue &= scores.masked_fill(word_ids == PAD, -math.inf).amax(-1) > -math.inf
        if length >= max_length:
            return
        if max_length - length <= min_length:
            needs_word = must_continue & (missing_words >= max_length - length)
            scores.masked_fill_(needs_word[..., None] & (word_ids == PAD), -math.inf)
        scores[..., END].masked_fill_(must_continue, -math.inf)


def find_repeating_tokens(history: Tensor, ngram_size: int) -> Tensor:
    """Return the ids [B, K, t - n + 1] that would repeat an n-gram of `history` [B, K, t], padded with PAD."""
    ngrams = history.unfold(-1, ngram_size, 1)  # [B, K, t - n + 1, n]
    has_same_prefix = (ngrams[..., :-1] == history[..., None, history.shape[-1] - ngram_size + 1 :]).all(-1)
    return ngrams[..., -1].masked_fill(~has_same_prefix, PAD)


@cache
def get_word_constraints(word_ids: tuple[int, ...]) -> WordConstraints:
    """Return the one instance for `word_ids`. A captured search reads its tensors, and is reused across decoders."""
    return WordConstraints(word_ids)
