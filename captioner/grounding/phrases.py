"""Alignment of raw sentences with image regions, and their segmentation into phrases."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from captioner.alignment.aligner import Aligner
from captioner.alignment.mrf import ChainMRF
from captioner.data.batching import pad_token_ids
from captioner.data.validation import split_user_sentence
from captioner.errors import UserError
from captioner.grounding.boxes import Box
from captioner.runtime.devices import inference_context
from captioner.structures import Regions
from captioner.text.vocabulary import END, Vocabulary, split_words


class Phrase(NamedTuple):
    """The whitespace tokens `start:end` of a sentence, and their `box`. `score` is their summed affinity with it."""

    start: int
    end: int
    phrase: str
    box: Box
    score: float


class SentenceAlignment(NamedTuple):
    """The alignment of a sentence's T whitespace tokens with the regions of an image."""

    affinity: Tensor  # [T, R]
    path: list[int]  # the MRF's region index for each token

    def find_best_region(self, start: int, end: int) -> int:
        """Return the index of the region with the highest summed affinity with the tokens `start:end`."""
        return int(self.affinity[start:end].sum(0).argmax())

    def split_phrases(self, sentence: str, boxes: Sequence[Box]) -> list[Phrase]:
        """Return a phrase for each run of tokens of `sentence` with one region. `boxes` has each region's box."""
        tokens, phrases = sentence.split(), []
        for region, run in groupby(range(len(tokens)), self.path.__getitem__):
            token_indices = list(run)
            start, end = token_indices[0], token_indices[-1] + 1
            score = float(self.affinity[start:end, region].sum())
            phrases.append(Phrase(start, end, " ".join(tokens[start:end]), boxes[region], score))
        return phrases


def align_sentences(
    aligner: Aligner,
    vocabulary: Vocabulary,
    image: Regions,
    sentences: Sequence[str],
    beta: float | None = None,
    owner: Iterable[int] | None = None,
) -> list[SentenceAlignment]:
    """Return the alignment of each of `sentences` with its image in `image`.

    `owner` is each sentence's image index, by default 0. `beta` overrides the aligner's `phrase_beta`. A whitespace
    token without words, such as punctuation, takes the region of the preceding word.
    """
    mrf, device = aligner.phrase_mrf if beta is None else ChainMRF(beta, tau=0), image.mask.device
    caption_words, token_ids = [], []
    source_indices = []  # for each sentence, the index of the whitespace token that each model token comes from
    for sentence in sentences:
        split_user_sentence(sentence)  # raises UserError for an invalid sentence
        word_groups = [split_words(token) for token in sentence.split()]
        id_groups = [
            vocabulary.remove_format_tokens(vocabulary.encode_text(token)[:-1]) if words else []
            for token, words in zip(sentence.split(), word_groups, strict=True)
        ]
        if not any(id_groups):
            raise UserError(f"The sentence {sentence!r} has no words. Pass a sentence that describes the image.")
        caption_words.append([word for words in word_groups for word in words])
        token_ids.append([*(token_id for ids in id_groups for token_id in ids), END])
        source_indices.append([index for index, ids in enumerate(id_groups) for _ in ids])
    with inference_context(device, torch.float32):
        encoded = aligner.encode_sentences(pad_token_ids(token_ids).to(device), caption_words)
        image_indices = torch.tensor(list(owner or [0] * len(token_ids)), device=device)
        packed_affinity = aligner.compute_affinities(image, encoded, image_indices)
        affinities, paths = (
            encoded.packing.order_by_caption(packed).cpu().split([len(indices) for indices in source_indices])
            for packed in (packed_affinity, mrf.infer_path(packed_affinity, encoded.packing))
        )
    return [
        _merge_model_tokens(affinity, path, torch.tensor(indices), len(sentence.split()))
        for sentence, indices, affinity, path in zip(sentences, source_indices, affinities, paths, strict=True)
    ]


def _merge_model_tokens(affinity: Tensor, path: Tensor, source_indices: Tensor, token_count: int) -> SentenceAlignment:
    """Give each whitespace token the summed `affinity` of its model tokens, and the last one's region in `path`."""
    summed_affinity = affinity.new_zeros(token_count, affinity.shape[1]).index_add(0, source_indices, affinity)
    last_indices = (torch.searchsorted(source_indices, torch.arange(token_count), right=True) - 1).clamp(min=0)
    return SentenceAlignment(summed_affinity, path[last_indices].tolist())
