"""The joint embedding of words and regions, and the image-sentence scores computed in it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captioner.alignment.mrf import ChainMRF
from captioner.alignment.tower import CaptionWords, TextTower
from captioner.packing import Packing
from captioner.projections.linear import RegionProjection
from captioner.structures import Regions
from captioner.text.vocabulary import END, PAD


class EncodedSentences(NamedTuple):
    word_vectors: Tensor  # [M, D], in the order of `packing`
    packing: Packing


class EncodedImages(NamedTuple):
    vectors: Tensor  # [B, R, D]
    mask: Tensor  # [B, R], True for a real region


class Aligner(nn.Module):
    """The alignment model of Karpathy and Fei-Fei, "Deep Visual-Semantic Alignments" (2015).

    `projection` gives the region vectors v_i and `encoder` the word vectors s_t. `scorer` reduces their affinities
    v_i . s_t to image-sentence scores, which `loss` ranks. `scale` multiplies every affinity, and so sets the relative
    weight of the ranking margin and of the MRF's beta.

    The paper normalizes nothing. With `normalise`, each region vector and the sum of each sentence's word vectors have
    unit norm. A long sentence then has no advantage, and the score of a single region is a cosine similarity.

    With any `scorer`, sentences are segmented into phrases by an MRF with `phrase_beta`. The ranking loss does not
    distinguish an object from a discriminative part of it, so `rank_prior` biases phrases toward confident boxes and
    `area_prior` toward large ones.

    `format_mask` [V] marks the tokens of punctuation and capitals, which the aligner skips.
    """

    format_mask: Tensor | None

    def __init__(
        self,
        projection: RegionProjection,
        encoder: nn.Module,
        scorer: nn.Module,
        loss: nn.Module,
        scale: float,
        normalise: bool,
        phrase_beta: float,
        rank_prior: float,
        area_prior: float,
        format_mask: Sequence[bool] | None = None,
    ) -> None:
        super().__init__()
        self.projection, self.encoder, self.scorer, self.loss = projection, encoder, scorer, loss
        self.scale, self.normalise = scale, normalise
        self.phrase_mrf = ChainMRF(phrase_beta, tau=0)
        self.rank_prior, self.area_prior = rank_prior, area_prior
        self.register_buffer("format_mask", torch.tensor(format_mask) if format_mask else None, persistent=False)

    def remove_format_tokens(self, tokens: Tensor) -> Tensor:
        """Return `tokens` [N, T] without those in `format_mask`, padded on the right to the same shape."""
        if self.format_mask is None:
            return tokens
        is_format = self.format_mask[tokens]
        return tokens.masked_fill(is_format, PAD).gather(1, is_format.int().argsort(dim=1, stable=True))

    def encode_images(self, regions: Regions) -> EncodedImages:
        """Return the vectors of `regions` in the joint space, multiplied by `scale`."""
        vectors = self.projection(regions)
        if self.normalise:
            vectors = nn.functional.normalize(vectors, dim=-1, eps=1e-6)
        return EncodedImages(vectors * self.scale, regions.mask)

    def encode_sentences(
        self, tokens: Tensor, caption_words: CaptionWords = (), packing_type: type[Packing] = Packing
    ) -> EncodedSentences:
        """Return the word vectors of `tokens` [N, T], packed with `packing_type`.

        The end token is excluded, except from a caption that has no other token. `caption_words` holds the same
        captions as strings, and only a text tower reads it.
        """
        tokens = self.remove_format_tokens(tokens)
        mask = (tokens != PAD) & (tokens != END)
        mask[:, 0] = True
        packing = packing_type(mask)
        inputs = caption_words if isinstance(self.encoder, TextTower) else packing.pack(tokens)
        word_vectors = packing.zero_padding(self.encoder(inputs, packing))  # a zero vector adds nothing to any score
        if self.normalise:
            norms = packing.sum(word_vectors.float()).norm(dim=1, keepdim=True).clamp(min=1e-6)
            word_vectors = word_vectors * norms.reciprocal().to(word_vectors.dtype).index_select(0, packing.caption)
        return EncodedSentences(word_vectors, packing)

    def forward(self, images: EncodedImages, sentences: EncodedSentences) -> Tensor:
        """Return the scores [N, B] of all `sentences` against all `images`."""
        region_vectors = images.vectors.transpose(0, 1)  # [R, B, D]
        affinity = (sentences.word_vectors @ region_vectors.flatten(0, 1).T).unflatten(1, region_vectors.shape[:2])
        return self.scorer(affinity, images.mask, sentences.packing)

    def compute_affinities(self, regions: Regions, sentences: EncodedSentences, owner: Tensor) -> Tensor:
        """Return v_i . s_t plus the region prior [M, R], for each packed word and the image of its sentence.

        `owner` [N] is the image index of each sentence. Padded regions have minus infinity.
        """
        packing, images = sentences.packing, self.encode_images(regions)
        padded_affinity = packing.unpack(sentences.word_vectors) @ images.vectors[owner].mT  # [N, T, R]
        affinity = padded_affinity[packing.caption, packing.step].float()
        image_indices = owner[packing.caption]
        mask, prior = regions.mask[image_indices], self.compute_region_prior(regions.boxes)[image_indices]
        # In units of each word's standard deviation over regions, the prior is invariant to scale and sentence length.
        masked_affinity = affinity.detach().masked_fill(~mask, torch.nan)
        std = (masked_affinity - masked_affinity.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
        return (affinity + std * prior).masked_fill(~mask, -torch.inf)

    def compute_region_prior(self, boxes: Tensor) -> Tensor:
        """Return area_prior * log(area) - rank_prior * log(rank) [B, R] for relative `boxes` [B, R, 4].

        The whole image, region 0, is assigned the mean log rank.
        """
        log_ranks = torch.arange(boxes.shape[1], device=boxes.device).clamp(min=1).log()
        log_ranks[0] = log_ranks.mean()
        log_areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1).clamp(min=1e-4).log()
        return self.area_prior * log_areas - self.rank_prior * log_ranks
