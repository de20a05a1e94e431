"""The interface and the result of a search, and the constraints that all searches share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from captioner.decoding.word_constraints import WordConstraints, find_repeating_tokens
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.structures import Regions
from captioner.text.vocabulary import END, PAD, START, UNKNOWN

ACCELERATOR_CHECK_INTERVAL = 6  # tokens between checks for finished captions; each check waits for the device
MAX_SEARCH_WIDTH = 1000  # beams or samples per image
MAX_CAPTION_LENGTH = 4096  # tokens


def get_check_interval(device: torch.device) -> int:
    """Return the number of tokens between two checks for finished captions on `device`."""
    return 1 if device.type == "cpu" else ACCELERATOR_CHECK_INTERVAL


def validate_search_width(key: str, width: int) -> int:
    """Return `width`, the value of the config key `key`, or raise `UserError` if it is out of range."""
    if not 1 <= width <= MAX_SEARCH_WIDTH:
        raise UserError(f"{key} must be from 1 to {MAX_SEARCH_WIDTH}; got {width}.")
    return width


class Decoded(NamedTuple):
    """Each image's K captions, best first. If a search finds fewer, the remaining entries have a score of -inf."""

    tokens: Tensor  # [B, K, T] words, the end token, then padding
    log_probability: Tensor  # [B, K] under the generator, the end token included
    score: Tensor  # [B, K] the sort key

    def select_best(self, count: int) -> "Decoded":
        """Return the `count` captions of each image with the highest `score`, best first."""
        order = self.score.sort(descending=True, stable=True).indices[:, :count]
        tokens = self.tokens.take_along_dim(order[..., None], dim=1)
        return Decoded(tokens, self.log_probability.gather(1, order), self.score.gather(1, order))


class Search:
    """The base class of decoding algorithms.

    A caption has `min_length` to `max_length` tokens before the end token, none of them special. If `block_ngrams` is
    n > 0, no n-gram occurs twice. A caption's score is its log-probability divided by its length to the power
    `length_penalty`, both including the end token. With `word_constraints`, `min_length` and `block_ngrams` count
    words, whatever their capitals and punctuation.
    """

    width: int  # the maximum number of captions per image
    word_constraints: WordConstraints | None = None  # set by the decoder

    def __init__(
        self, length_penalty: float = 1.0, min_length: int = 1, max_length: int = 20, block_ngrams: int = 0
    ) -> None:
        if not 1 <= min_length <= max_length:
            raise UserError(f"decode.min_length must be from 1 to decode.max_length ({max_length}); got {min_length}.")
        for key, value in {"length_penalty": length_penalty, "block_ngrams": block_ngrams}.items():
            if value < 0:
                raise UserError(f"decode.{key} must be 0 or more; got {value}.")
        if max_length > MAX_CAPTION_LENGTH:
            raise UserError(f"decode.max_length must be at most {MAX_CAPTION_LENGTH}; got {max_length}.")
        self.length_penalty, self.block_ngrams = length_penalty, block_ngrams
        self.min_length, self.max_length = min_length, max_length

    def __call__(self, generator: Generator, regions: Regions, keep: int = 1) -> Decoded:
        """Return the `keep` best captions that `generator` produces for each image of `regions`."""
        raise NotImplementedError

    def mask_forbidden_tokens(self, scores: Tensor, history: Tensor) -> Tensor:
        """Set `scores` [B, K, V] to -inf, in place, for the tokens that may not follow `history`, and return it.

        `history` [B, K, t] holds the generated tokens, without START.
        """
        length, n = history.shape[-1], self.block_ngrams
        if self.word_constraints is not None:
            self.word_constraints.mask_tokens(scores, history, self.min_length, self.max_length, n)
        elif 0 < n <= length:
            scores.scatter_(-1, find_repeating_tokens(history, n), -math.inf)
        for special in (PAD, START, UNKNOWN):  # a list as an index would be a copy that waits for the device
            scores[..., special] = -math.inf
        if length >= self.max_length:
            scores[..., END + 1 :] = -math.inf
        elif length < self.min_length and self.word_constraints is None:
            # N-gram blocking can exhaust a tiny vocabulary, and then the caption must end early.
            scores[..., END].masked_fill_(scores[..., END + 1 :].amax(-1) > -math.inf, -math.inf)
        return scores

    def list_check_lengths(self, device: torch.device) -> list[int]:
        """Return the token counts after which the search looks for finished captions. The last is its limit."""
        interval = get_check_interval(device)
        return [*range(interval, self.max_length + 1, interval), self.max_length + 1]

    def make_empty_result(self, image_count: int, keep: int, device: torch.device) -> Decoded:
        """Return a result on `device` with `keep` entries for each of `image_count` images, all scored -inf."""
        scores = torch.full((image_count, keep), -math.inf, device=device)
        tokens = torch.full((image_count, keep, self.max_length + 1), PAD, device=device)
        return Decoded(tokens, scores, scores.clone())
