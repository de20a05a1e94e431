"""The methods of scoring sentences against images, which ranking evaluation and search share."""

from typing import Any, Protocol

import torch
from torch import Tensor

from captioner.alignment.tower import CaptionWords
from captioner.boltzmann.base import BoltzmannMachine
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.model.model import Model
from captioner.nn.cross_entropy import compute_cross_entropy
from captioner.structures import Captions, Regions

IMAGE_CHUNK_SIZE = 100  # images per batch, in both inference and evaluation
_MAX_TOKENS_PER_PASS = 4000


class Matcher(Protocol):
    """Scores every sentence against every image, after encoding each once. `Aligner` implements it."""

    def encode_images(self, regions: Regions, /) -> Any:
        """Return the representation of the B images in `regions`."""

    def encode_sentences(self, tokens: Tensor, caption_words: CaptionWords, /) -> Any:
        """Return the representation of N sentences, given as both `tokens` [N, T] and `caption_words`."""

    def __call__(self, images: Any, sentences: Any) -> Tensor:
        """Return the scores [N, B] of the encoded `sentences` against the encoded `images`. Higher is better."""


def build_matcher(model: Model, by: str | None = None) -> Matcher:
    """Return the matcher `by`: "alignment", "machine" or "perplexity". The default is the first that `model` has."""
    if not model.mean_features.numel():
        raise UserError("A vision-language model cannot rank images or sentences. Use a run with an aligner.")
    matchers: dict[str, Matcher | None] = {
        "alignment": model.aligner,
        "machine": None if model.boltzmann_machine is None else BoltzmannMatcher(model.boltzmann_machine),
        "perplexity": None if model.generator is None else PerplexityMatcher(model.generator, model.mean_features),
    }
    available = {name: matcher for name, matcher in matchers.items() if matcher is not None}
    if by is not None and by not in available:
        raise UserError(f"This run cannot rank by '{by}'. Choose from: {', '.join(available)}.")
    return available[by or next(iter(available))]


class BoltzmannMatcher:
    """Scores a pair by the similarity of the image's features to those that `machine` infers from the sentence."""

    def __init__(self, machine: BoltzmannMachine) -> None:
        self.machine = machine

    def encode_images(self, regions: Regions) -> Tensor:
        return self.machine.embed_images(regions)

    def encode_sentences(self, tokens: Tensor, caption_words: CaptionWords) -> Tensor:
        return self.machine.embed_captions(tokens)

    def __call__(self, images: Tensor, sentences: Tensor) -> Tensor:
        return (sentences @ images.T).float()


class PerplexityMatcher:
    """Scores sentence w and image x by log [PPL(w | the mean image) / PPL(w | x)], after Kiros et al. (2014).

    Images are therefore ranked by perplexity, and a sentence gains nothing from being probable for every image. Each
    pair costs a forward pass of `generator`. `mean_features` [R, D] are the regions of the mean image.
    """

    def __init__(self, generator: Generator, mean_features: Tensor) -> None:
        self.generator, region_count = generator, len(mean_features)
        boxes = mean_features.new_tensor([0, 0, 1, 1]).expand(1, region_count, 4)
        self.mean_image = Regions(mean_features[None].half(), boxes, boxes.new_ones(1, region_count, dtype=torch.bool))

    def encode_images(self, regions: Regions) -> Regions:
        return regions

    def encode_sentences(self, tokens: Tensor, caption_words: CaptionWords) -> tuple[Tensor, Tensor]:
        return tokens, self._compute_log_perplexity(self.mean_image, tokens)

    def __call__(self, images: Regions, sentences: tuple[Tensor, Tensor]) -> Tensor:
        tokens, baseline = sentences
        chunks = images.split(max(1, _MAX_TOKENS_PER_PASS // tokens.numel()))
        return baseline - torch.cat([self._compute_log_perplexity(chunk, tokens) for chunk in chunks], dim=1)

    def _compute_log_perplexity(self, regions: Regions, tokens: Tensor) -> Tensor:
        """Return the log perplexity [N, B] of each sentence in `tokens` [N, T], given each image in `regions`."""
        image_count, results = len(regions.mask), []
        for chunk in tokens.split(max(1, _MAX_TOKENS_PER_PASS // tokens.shape[1])):
            owner = torch.arange(image_count, device=tokens.device).repeat(len(chunk))
            pairs = Captions(chunk.repeat_interleave(image_count, dim=0), owner)
            losses = compute_negative_log_likelihood(self.generator, regions, pairs)
            results.append((losses / pairs.mask.sum(1)).view(len(chunk), image_count))
        return torch.cat(results)


def compute_negative_log_likelihood(
    generator: Generator, regions: Regions, captions: Captions, label_smoothing: float = 0
) -> Tensor:
    """Return the cross-entropy [N] of each of `captions` given its image in `regions`, summed over its tokens."""
    mask = captions.mask
    losses = compute_cross_entropy(generator(regions, captions), captions.tokens[mask], label_smoothing)
    return losses.new_zeros(mask.shape).masked_scatter(mask, losses).sum(1)
