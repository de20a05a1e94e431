"""Evaluates image-caption retrieval without materializing the full score matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioner.data.batching import EncodedSplit
from captioner.inference.matching import Matcher
from captioner.metrics.ranking import compute_ranking_scores
from captioner.runtime.distributed import DistributedContext

# COCO's "1K" protocol: a split of exactly FOLD_COUNT * FOLD_SIZE images is also ranked within each fold.
FOLD_COUNT, FOLD_SIZE = 5, 1000


def compute_retrieval_scores(
    matcher: Matcher, data: EncodedSplit, chunks: Sequence[range], distributed: DistributedContext
) -> dict[str, float]:
    """Return the recalls and median ranks of `matcher` on `data`, whose image indices `chunks` partitions in order."""
    image_to_text, text_to_image = _compute_ranks(matcher, data, chunks, distributed)
    scores = compute_ranking_scores(image_to_text[0], text_to_image[0])
    if len(data) == FOLD_COUNT * FOLD_SIZE:
        image_folds = np.arange(len(data)) // FOLD_SIZE
        caption_folds = np.repeat(image_folds, [len(example.captions) for example in data.split.examples])
        fold_scores = [
            compute_ranking_scores(image_to_text[1][image_folds == fold], text_to_image[1][caption_folds == fold])
            for fold in range(FOLD_COUNT)
        ]
        scores |= {f"1K_{name}": float(np.mean([values[name] for values in fold_scores])) for name in scores}
    return scores


def _compute_ranks(
    matcher: Matcher, data: EncodedSplit, chunks: Sequence[range], distributed: DistributedContext
) -> tuple[np.ndarray, np.ndarray]:
    """Return the [2, B] ranks of each image's best true caption, and the [2, N] ranks of each caption's image.

    Row 0 ranks within the whole split, and row 1 within the positive pair's fold. The positive pairs are scored first.
    A rank is then 1 plus the number of negative pairs that score at least as high, counted one chunk at a time.
    """
    device, chunk_indices = distributed.device, range(len(chunks))
    encoded_images = [matcher.encode_images(data.read_regions(chunk).to(device)) for chunk in chunks]

    def encode_captions(chunk_index: int) -> tuple[Any, Tensor]:
        """Return the chunk's encoded captions, and the index in the chunk of each caption's image."""
        tokens, owner = data.get_captions(chunks[chunk_index])
        return matcher.encode_sentences(tokens.to(device), data.get_words(chunks[chunk_index])), owner

    def score_positives(chunk_index: int) -> tuple[Tensor, Tensor]:
        """Return each caption's score with its own image, and each image's maximum of those scores."""
        sentences, owner = encode_captions(chunk_index)
        scores = matcher(encoded_images[chunk_index], sentences).cpu().gather(1, owner[:, None])[:, 0]
        max_scores = scores.new_full((len(chunks[chunk_index]),), -math.inf).scatter_reduce(0, owner, scores, "amax")
        return scores, max_scores

    caption_positives, chunk_maxima = zip(
        *distributed.map_sharded(score_positives, chunk_indices, "Aligning"), strict=True
    )
    image_positives, image_indices = torch.cat(chunk_maxima), torch.arange(len(data))

    def count_higher_negatives(chunk_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the chunk's captions, the counts for every image as a query and for each caption as a query."""
        sentences, owner = encode_captions(chunk_index)
        scores = torch.cat([matcher(images, sentences) for images in encoded_images], dim=1).cpu()
        true_indices = (owner + chunks[chunk_index].start)[:, None]
        is_other_image = true_indices != image_indices
        is_same_fold = true_indices // FOLD_SIZE == image_indices // FOLD_SIZE
        is_negative = torch.stack([is_other_image, is_other_image & is_same_fold])
        # `~(a < b)` instead of `a >= b`, so that a NaN score never ranks first.
        image_counts = (is_negative & ~(scores < image_positives)).sum(1)
        caption_counts = (is_negative & ~(scores < caption_positives[chunk_index][:, None])).sum(2)
        return image_counts.numpy(), caption_counts.numpy()

    image_counts, caption_counts = zip(
        *distributed.map_sharded(count_higher_negatives, chunk_indices, "Ranking"), strict=True
    )
    return 1 + np.sum(image_counts, axis=0), 1 + np.concatenate(caption_counts, axis=1)
