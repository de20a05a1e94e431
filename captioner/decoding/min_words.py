"""Makes a subword generator's captions contain at least `min_length` words."""

import re
from functools import cached_property

import torch
from torch import Tensor

from captioner.generators.base import Generator, State
from captioner.structures import Regions
from captioner.text.vocabulary import END, PAD, SPECIAL_TOKENS, SubwordVocabulary

_TOKENS, _MISSING_WORDS = "min_words/tokens", "min_words/missing"


class MinWordCount(Generator):
    """Wraps `generator` so that a caption of at most `max_length` tokens decodes to at least `min_length` words.

    A search counts tokens, but a subword token can decode to white space, punctuation or part of a character, which the
    caption omits. So the end token is masked while words are missing, and once each remaining token is needed for
    one of them, so is every token that does not start a word. The probability removed goes to the padding token, which
    no search emits, so the other tokens keep their log-probabilities.
    """

    def __init__(self, generator: Generator, vocabulary: SubwordVocabulary, min_length: int, max_length: int) -> None:
        super().__init__()
        self.generator, self.vocabulary = generator, vocabulary
        self.min_length, self.max_length = min_length, max_length

    def start(self, regions: Regions) -> State:
        per_image, per_beam = self.generator.start(regions)
        missing_words = torch.full((len(regions.mask), 1), self.min_length, device=regions.mask.device)
        tokens = missing_words.new_empty(len(missing_words), 1, 0)
        return State(per_image, {**per_beam, _TOKENS: tokens, _MISSING_WORDS: missing_words})

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        per_beam = dict(state.per_beam)
        history = torch.cat([per_beam.pop(_TOKENS), tokens[..., None]], dim=-1)  # [B, K, T], starting with START
        missing_words = per_beam.pop(_MISSING_WORDS).clone()  # [B, K]
        logits, (per_image, per_beam) = self.generator.step(tokens, State(state.per_image, per_beam))
        incomplete = missing_words > 0
        if rows := history[incomplete].tolist():
            missing_words[incomplete] = missing_words.new_tensor(
                [self.min_length - len(self.vocabulary.decode(row)) for row in rows]
            )
            logits = self._mask_logits(logits.float(), missing_words, self.max_length + 1 - history.shape[-1])
        return logits, State(per_image, {**per_beam, _TOKENS: history, _MISSING_WORDS: missing_words})

    def _mask_logits(self, logits: Tensor, missing_words: Tensor, remaining_tokens: int) -> Tensor:
        """Return `logits` [B, K, V] for beams that lack `missing_words` [B, K] and may add `remaining_tokens`."""
        if remaining_tokens == 0:
            return logits
        masked = torch.zeros_like(logits, dtype=torch.bool)
        if (must_start_word := missing_words >= remaining_tokens).any():
            masked[must_start_word] = ~self._word_start_mask.to(logits.device)
        masked[..., END] = masked[..., PAD] = missing_words > 0
        removed = logits.masked_fill(~masked, -torch.inf).logsumexp(-1)
        result = logits.masked_fill(masked, -torch.inf)
        result[..., PAD] = torch.where(missing_words > 0, removed, logits[..., PAD])
        return result

    @cached_property
    def _word_start_mask(self) -> Tensor:
        """The mask [V] of the tokens that are a space and letters or, if there are none, of the alphanumeric ones."""
        token_pairs = [[index, index] for index in range(len(self.vocabulary.words))]
        texts = self.vocabulary.tokenizer.decode_batch(token_pairs)
        flags = [re.fullmatch(r"\s*([^\W_]+)\s+\1", text) is not None for text in texts]
        return torch.tensor(
            [False] * len(SPECIAL_TOKENS) + (flags if any(flags) else [text.isalnum() for text in texts])
        )
