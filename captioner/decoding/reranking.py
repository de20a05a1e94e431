"""Rerankers. Each is called with the decoder, the regions and a search's captions, and returns new scores [B, K]."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captioner.decoding.base import Decoded
from captioner.decoding.sampling import Sampling
from captioner.errors import UserError
from captioner.metrics.cider import CiderD
from captioner.metrics.references import References
from captioner.registry import register
from captioner.structures import Regions

if TYPE_CHECKING:
    from captioner.decoding.decoder import CaptionDecoder


@register("rerank", "consensus")
class ConsensusReranker:
    """Minimum Bayes risk decoding: scores a caption by its CIDEr-D against the model's own samples.

    The options are those of `Sampling`. If `samples` is 0, the search's captions are the pseudo-references. N-grams are
    weighted by their document frequencies in the training captions.
    """

    reads_boxes = False

    def __init__(self, samples: int = 30, temperature: float = 0.7, top_k: int = 20, seed: int = 0) -> None:
        self.sampling = Sampling(samples, temperature, top_k, seed=seed) if samples else None

    def __call__(self, decoder: "CaptionDecoder", regions: Regions, decoded: Decoded) -> Tensor:
        samples, get_scored_tokens = decoded, decoder.vocabulary.get_scored_tokens
        if self.sampling is not None:
            self.sampling.max_length = decoder.search.max_length
            samples = self.sampling(decoder.generator, regions, keep=self.sampling.width)
        references = References(
            [
                [get_scored_tokens(row) for row, is_real in zip(rows, mask, strict=True) if is_real]
                for rows, mask in zip(samples.tokens.tolist(), samples.score.isfinite().tolist(), strict=True)
            ]
        )
        image_count, width, _ = decoded.tokens.shape
        captions = [get_scored_tokens(row) for row in decoded.tokens.flatten(0, 1).tolist()]
        comparison = references.compare(captions, [image for image in range(image_count) for _ in range(width)])
        utility = CiderD(references, decoder.frequencies).statistics(comparison)
        return torch.from_numpy(utility).view(image_count, width).to(decoded.score)


@register("rerank", "alignment")
class AlignmentReranker:
    """Adds `weight` times the aligner's score of a caption with its image to the search's own score."""

    def __init__(self, weight: float = 0.1) -> None:
        self.weight = weight

    def __call__(self, decoder: "CaptionDecoder", regions: Regions, decoded: Decoded) -> Tensor:
        aligner = decoder.aligner
        if aligner is None:
            raise UserError("rerank=alignment needs a run that was trained with the aligner. Choose another rerank.")
        image_count, width, _ = decoded.tokens.shape
        tokens = decoded.tokens.flatten(0, 1)
        sentences = aligner.encode_sentences(tokens, [decoder.vocabulary.decode(row) for row in tokens.tolist()])
        scores = aligner(aligner.encode_images(regions), sentences)
        return decoded.score + self.weight * scores.view(image_count, width, image_count).diagonal(dim1=0, dim2=2).T
