"""Trains the describer on the (box, phrase) pairs that the Markov random field (MRF) aligns in each batch."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captioner.alignment.mrf import ChainMRF
from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.inference.matching import compute_negative_log_likelihood
from captioner.metrics.language import ARTICLES, BAD_ENDINGS
from captioner.model.model import Model
from captioner.registry import register
from captioner.runtime.devices import disable_gradients
from captioner.structures import Captions
from captioner.text.vocabulary import END, PAD, UNKNOWN, Vocabulary
from captioner.training.objectives import Objective, Step


class Spans(NamedTuple):
    """P phrases. Each is `tokens[caption, start:end]`, aligned with `region` of its caption's image. Fields are [P]."""

    caption: Tensor
    start: Tensor
    end: Tensor
    region: Tensor

    def build_mask(self, length: int) -> Tensor:
        """Return the mask [P, `length`] of each phrase's positions in its caption."""
        positions = torch.arange(length, device=self.start.device)
        return (self.start[:, None] <= positions) & (positions < self.end[:, None])

    def gather_tokens(self, tokens: Tensor) -> Tensor:
        """Return the phrases of the captions `tokens` [N, T] as captions [P, T + 1], each terminated by END."""
        positions = self.start[:, None] + torch.arange(tokens.shape[1] + 1, device=tokens.device)
        phrases = tokens[self.caption].gather(1, positions.clamp(max=tokens.shape[1] - 1))
        return phrases.masked_fill(positions == self.end[:, None], END).masked_fill(positions > self.end[:, None], PAD)


def find_spans(path: Tensor, is_content: Tensor, is_article: Tensor) -> Spans:
    """Return the segments of `path` that have one region, each trimmed to start and end at a content word.

    All arguments are [N, T]. An article directly before the first content word is included. A segment without a content
    word is dropped.
    """
    segment_ids = (path != nn.functional.pad(path[:, :-1], (1, 0), value=-2)).flatten().cumsum(0).view_as(path)
    caption, position = is_content.nonzero().unbind(1)
    word_counts = segment_ids[caption, position].unique_consecutive(return_counts=True)[1]
    last_word = word_counts.cumsum(0) - 1
    caption, start, end = caption[last_word], position[last_word - word_counts + 1], position[last_word] + 1
    follows_article = nn.functional.pad(is_article, (1, 0))[caption, start]
    return Spans(caption, start - follows_article.long(), end, path[caption, start])


@register("objective", "regions")
class RegionCaptionObjective(Objective):
    """-log sum_i q(i | phrase) p(phrase | box i), per token.

    Each caption's path is the MRF's most probable one under `beta`, or with `tau` a sample from its posterior. The
    path's segments are the phrases. With `candidates=1`, i is the path's own box and the aligner gets no gradient: that
    is the second stage of Karpathy and Fei-Fei (2015). With more, the next best boxes for the phrase are added and q is
    the posterior among them, so the aligner learns to prefer the box from which the describer best predicts the words.
    """

    needs = "describer"

    def __init__(self, beta: float, tau: float, candidates: int, label_smoothing: float) -> None:
        super().__init__()
        if candidates < 1 or (candidates > 1 and not tau) or not 0 <= label_smoothing < 1:
            raise UserError(
                "objectives.regions needs 1 candidate, or more with tau above 0, and label_smoothing in [0, 1); "
                f"got candidates={candidates}, tau={tau} and label_smoothing={label_smoothing}."
            )
        self.mrf, self.candidate_count, self.label_smoothing = ChainMRF(beta, tau), candidates, label_smoothing

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        self.data = data
        self.function_word_ids = _encode_single_token_words(data.vocabulary, BAD_ENDINGS)
        if data.vocabulary.cased:  # a phrase neither starts nor ends at a subword token of punctuation
            is_punctuation = torch.tensor(data.vocabulary.list_word_ids()) == PAD
            self.function_word_ids = torch.cat([self.function_word_ids, is_punctuation.nonzero()[:, 0]])
        self.article_ids = _encode_single_token_words(data.vocabulary, ARTICLES)

    def forward(self, model: Model, step: Step) -> Tensor:
        assert model.describer is not None
        assert model.aligner is not None
        tokens, owner = model.aligner.remove_format_tokens(step.captions.tokens), step.captions.owner
        affinity, path = self._align_captions(model, step)
        is_function_word = torch.isin(tokens, self.function_word_ids.to(tokens.device))
        is_article = torch.isin(tokens, self.article_ids.to(tokens.device))
        # Region 0 is the whole image, whose phrases are the generator's task.
        is_content = (path > 0) & ~is_function_word & (tokens != UNKNOWN)
        has_phrases = is_content.any()
        is_content[0, 0] |= ~has_phrases  # every rank must contribute a gradient, even if it is zero
        spans = find_spans(path, is_content, is_article)

        phrase_mask = spans.build_mask(tokens.shape[1])
        box_scores = affinity[spans.caption].masked_fill(~phrase_mask[..., None], 0).sum(1)[:, 1:]  # [P, R - 1]
        box_count = box_scores.shape[1]
        candidate_count = min(self.candidate_count, box_count)
        is_path_box = nn.functional.one_hot((spans.region - 1).clamp(min=0), box_count).bool()
        box_indices = box_scores.detach().masked_fill(is_path_box, torch.inf).topk(candidate_count).indices
        log_q = (box_scores.gather(1, box_indices).clamp(min=-1e4) / (self.mrf.tau or 1)).log_softmax(1)

        image_indices = owner[spans.caption].repeat_interleave(candidate_count)
        regions = step.regions.isolate_regions(image_indices, box_indices.flatten() + 1)
        phrase_tokens = spans.gather_tokens(tokens).repeat_interleave(candidate_count, dim=0)
        phrases = Captions(phrase_tokens, torch.arange(len(phrase_tokens), device=tokens.device))
        losses = compute_negative_log_likelihood(model.describer, regions, phrases, self.label_smoothing).view_as(log_q)
        lengths = step.distributed.all_gather_rows(spans.end - spans.start + 1)
        step.logged["phrase_length"] = lengths.float().mean() - 1
        return step.distributed.all_gather_rows(-(log_q - losses).logsumexp(1) * has_phrases).sum() / lengths.sum()

    def _align_captions(self, model: Model, step: Step) -> tuple[Tensor, Tensor]:
        """Return the word-region affinities [N, T, R], and each word's region [N, T], which is -1 after the last."""
        aligner, trains_aligner, (tokens, owner) = model.aligner, self.candidate_count > 1, step.captions
        assert aligner is not None
        with nullcontext() if trains_aligner else disable_gradients(step.regions.boxes):
            aligner.train(trains_aligner)
            sentences = aligner.encode_sentences(tokens, self.data.get_words(step.images))
            affinity = aligner.compute_affinities(step.regions, sentences, owner)
            aligner.train()
        indices = (sentences.packing.caption, sentences.packing.step)
        path = torch.full_like(tokens, -1).index_put(indices, self.mrf.infer_path(affinity, sentences.packing))
        return affinity.new_zeros(*tokens.shape, affinity.shape[1]).index_put(indices, affinity), path


def _encode_single_token_words(vocabulary: Vocabulary, words: frozenset[str]) -> Tensor:
    """Return the ids of those of the English `words` that are one token, in any case.

    Other languages' phrases are not trimmed.
    """
    encoded = (vocabulary.encode([word]) for word in sorted(words))
    ids = torch.tensor([ids[0] for ids in encoded if len(ids) == 2 and ids[0] != UNKNOWN], dtype=torch.long)
    if not vocabulary.cased:
        return ids
    word_ids = torch.tensor(vocabulary.list_word_ids())
    return (torch.isin(word_ids, word_ids[ids]) & (word_ids != PAD)).nonzero()[:, 0]
