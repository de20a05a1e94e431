"""Generates caption text from region features, with a configured search and reranker."""

import math
from typing import NamedTuple

import torch

from captioner.alignment.aligner import Aligner
from captioner.decoding.base import Decoded, Search
from captioner.decoding.min_words import MinWordCount
from captioner.decoding.word_constraints import get_word_constraints
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.generators.ensemble import iterate_weighted_members
from captioner.metrics.cider import DocumentFrequencies
from captioner.registry import ComponentSpec, as_dict, build_component
from captioner.runtime.devices import get_fast_dtype, inference_context
from captioner.structures import Regions
from captioner.text.vocabulary import SubwordVocabulary, Vocabulary

_MAX_LOGITS_PER_STEP = 2**23  # bounds the memory of a wide search over a large vocabulary


class Candidate(NamedTuple):
    """One of an image's captions, with its scores."""

    caption: str
    log_probability: float  # under the generator, the end token included
    score: float  # the sort key: the search's score, or the reranker's


class CaptionDecoder:
    """Decodes `generator` with the search and the reranker that the config sections `decode` and `rerank` describe.

    Rerankers use `aligner`, and the `frequencies` of the training captions' n-grams. `trust_code` allows a `kind` that
    is an import path. Decoding runs in full precision, so that a caption does not depend on the hardware or on the
    other images of its batch, unless `decode.bf16` trades that for speed. With `writes_phrases`, the
    results are parts of a sentence, such as the captions of boxes.
    """

    def __init__(
        self,
        decode: ComponentSpec,
        rerank: ComponentSpec,
        generator: Generator,
        aligner: Aligner | None,
        vocabulary: Vocabulary,
        frequencies: DocumentFrequencies,
        trust_code: bool = False,
        writes_phrases: bool = False,
    ) -> None:
        self.generator, self.aligner, self.vocabulary, self.frequencies = generator, aligner, vocabulary, frequencies
        self._decode_ids = vocabulary.decode_phrase if writes_phrases else vocabulary.decode_text
        search_options = as_dict(decode)
        self.bf16 = search_options.pop("bf16", False)
        self.search: Search = build_component("decode", search_options, trust_code=trust_code)
        if vocabulary.format_ids or (vocabulary.cased and getattr(self.search, "block_ngrams", 0) > 0):
            self.search.word_constraints = get_word_constraints(tuple(vocabulary.list_word_ids()))
        self._constrained_generator = generator
        if isinstance(vocabulary, SubwordVocabulary):
            _check_positions(generator, self.search.max_length)
            self._constrained_generator = MinWordCount(
                generator, vocabulary, self.search.min_length, self.search.max_length
            )
        has_reranker = as_dict(rerank).get("kind") != "none"
        self.rerank = build_component("rerank", rerank, trust_code=trust_code) if has_reranker else None
        self.reads_boxes = generator.reads_boxes or getattr(self.rerank, "reads_boxes", has_reranker)

    def generate_captions(self, regions: Regions) -> list[str]:
        """Return the best caption of each image of `regions`."""
        return [candidates[0].caption for candidates in self.generate_candidates(regions, 1)]

    def generate_candidates(self, regions: Regions, count: int) -> list[list[Candidate]]:
        """Return up to `count` captions for each image of `regions`, best first."""
        if not 1 <= count <= self.search.width:
            raise UserError(
                f"This search returns 1 to {self.search.width} captions per image; got a count of {count}. "
                "Increase decode.beam_size or decode.samples."
            )
        device = next(self.generator.parameters()).device
        batch_size = max(1, _MAX_LOGITS_PER_STEP // (self.search.width * len(self.vocabulary)))
        candidates = []
        for batch in regions.to(device).split(batch_size):
            with inference_context(device, get_fast_dtype(device) if self.bf16 else torch.float32):
                decoded = self._decode_batch(batch, count)
            candidates += self._convert_to_candidates(decoded)
        return candidates

    def _decode_batch(self, regions: Regions, count: int) -> Decoded:
        decoded = self.search(self._constrained_generator, regions, self.search.width if self.rerank else count)
        if not decoded.score.isfinite().any(1).all():
            raise UserError(
                "The generator's logits are NaN or infinite, so no caption has a finite score. "
                "Its weights have diverged: use an earlier checkpoint, or train with a lower optimizer.lr."
            )
        if not self.rerank:
            return decoded
        score = self.rerank(self, regions, decoded).masked_fill(decoded.score.isinf(), -math.inf)
        return decoded._replace(score=score).select_best(count)

    def _convert_to_candidates(self, decoded: Decoded) -> list[list[Candidate]]:
        return [
            [
                Candidate(self._decode_ids(tokens), log_probability, score)
                for tokens, log_probability, score in zip(*image, strict=True)
                if score > -math.inf
            ]
            for image in zip(*(tensor.tolist() for tensor in decoded), strict=True)
        ]


def _check_positions(generator: Generator, max_length: int) -> None:
    """Raise `UserError` if a language model in `generator` has no position embeddings for `max_length` tokens."""
    for _, member in iterate_weighted_members(generator):
        capacity = getattr(member, "max_length", None)
        if capacity is not None and max_length > capacity:
            raise UserError(
                f"decode.max_length must be at most {capacity}, the number of positions that the language model has "
                f"after generator.prefix; got {max_length}."
            )
