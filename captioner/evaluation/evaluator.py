"""Scores a model on a split, both for validation during training and for `captioner evaluate`."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from captioner.data.batching import EncodedSplit
from captioner.data.corpus import ImageId
from captioner.data.prompted_split import PromptedSplit
from captioner.decoding.decoder import CaptionDecoder
from captioner.evaluation.retrieval import compute_retrieval_scores
from captioner.generators.base import Generator
from captioner.inference.matching import IMAGE_CHUNK_SIZE, build_matcher, compute_negative_log_likelihood
from captioner.inference.tagging import evaluate_tagging
from captioner.metrics.language import TrainingText, compute_language_scores
from captioner.metrics.scorer import CaptionScorer
from captioner.model.model import Model
from captioner.runtime.devices import inference_context
from captioner.runtime.distributed import DistributedContext

_MAX_LOGITS_PER_PASS = 2**26


class Evaluator:
    """Evaluates `model` on `data`, sharded across the ranks of `distributed`. Every rank gets the same results.

    `model` must be in eval mode and on `distributed.device`. `decoder` is None if it has no generator.
    """

    def __init__(
        self, model: Model, decoder: CaptionDecoder | None, data: EncodedSplit, distributed: DistributedContext
    ) -> None:
        self.model, self.decoder, self.data, self.distributed = model, decoder, data, distributed
        # The chunks of image indices do not depend on the world size, so neither does any score.
        chunk_size = data.extractor.chunk_size if isinstance(data, PromptedSplit) else IMAGE_CHUNK_SIZE
        self.chunks = _split_indices(len(data), chunk_size)
        # A teacher-forced pass holds the logits of all its tokens, which a language model's vocabulary makes large.
        max_image_count = _MAX_LOGITS_PER_PASS * len(data) // max(1, len(data.tokens) * len(data.vocabulary))
        self.scoring_chunks = _split_indices(len(data), max(1, min(chunk_size, max_image_count)))

    @cached_property
    def scorer(self) -> CaptionScorer:
        """The caption metrics, prepared from the split's references."""
        return CaptionScorer({example.id: example.captions for example in self.data.split.examples})

    def generate_captions(self) -> dict[ImageId, str]:
        """Return a caption for each image id, or an empty dictionary if there is no decoder."""
        decoder = self.decoder
        if decoder is None:
            return {}

        def caption_chunk(chunk: range) -> dict[ImageId, str]:
            captions = decoder.generate_captions(self.data.read_regions(chunk))
            return {self.data.split.examples[index].id: text for index, text in zip(chunk, captions, strict=True)}

        chunk_captions = self.distributed.map_sharded(caption_chunk, self.chunks, "Captioning")
        return {image_id: caption for captions in chunk_captions for image_id, caption in captions.items()}

    def compute_scores(
        self,
        captions: Mapping[ImageId, str],
        ranking_dtype: torch.dtype = torch.float32,
        training_text: TrainingText | None = None,
        rank_by: str | None = None,
    ) -> dict[str, float]:
        """Return the caption, tagging and retrieval scores that the model's components support.

        Args:
            captions: The result of `generate_captions`.
            ranking_dtype: The autocast dtype of retrieval.
            training_text: The summary of the training captions, which `novel` and `rare_word_recall` need.
            rank_by: The matcher for retrieval. Ranking by perplexity is slow, and runs only if it is named here.
        """
        model, device = self.model, self.distributed.device
        scores: dict[str, float] = {}
        if model.generator is not None:
            examples = self.data.split.examples
            scores |= self.scorer.score(captions)
            scores |= compute_language_scores(
                [captions[example.id] for example in examples],
                [example.captions for example in examples],
                training_text,
            )
            with inference_context(device, torch.float32):
                scores["perplexity"] = self._compute_perplexity(model.generator)
        if model.boltzmann_machine is not None:
            scores |= evaluate_tagging(model.boltzmann_machine, self.data, device)
        if rank_by or model.aligner is not None or model.boltzmann_machine is not None:
            with inference_context(device, ranking_dtype):
                matcher = build_matcher(model, rank_by)
                scores |= compute_retrieval_scores(matcher, self.data, self.chunks, self.distributed)
        return scores

    def _compute_perplexity(self, generator: Generator) -> float:
        """Return the references' perplexity per word, whatever the tokenization. The end token counts as a word.

        A word outside the vocabulary is scored as the unknown token.
        """

        def sum_chunk_losses(chunk: range) -> float:
            batch = self.data.read_batch(chunk).to(self.distributed.device)
            return math.fsum(compute_negative_log_likelihood(generator, *batch).tolist())

        total_loss = sum(self.distributed.map_sharded(sum_chunk_losses, self.scoring_chunks, "Perplexity"))
        word_count = sum(len(words) + 1 for words in self.data.split.words)
        return float(np.exp(total_loss / word_count))


def _split_indices(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
