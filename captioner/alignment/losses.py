"""Ranking losses over the image-sentence scores of a batch."""

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.registry import register


class RankingLoss(nn.Module):
    """The mean over positive pairs of two penalties, one for each retrieval direction.

    A positive pair has two sets of negative samples: its sentence with every other image, and its image with every
    sentence of another image. An image's own captions are never negative samples.
    """

    def forward(self, scores: Tensor, owner: Tensor) -> Tensor:
        """Return the scalar loss of `scores` [N, B], where `owner` [N] is the image index of each sentence."""
        positive_scores = scores.gather(1, owner[:, None])
        is_positive = owner[:, None] == torch.arange(scores.shape[1], device=owner.device)
        negative_scores = scores.masked_fill(is_positive, -torch.inf)
        image_penalty = self.compute_penalty(negative_scores - positive_scores)
        sentence_penalty = self.compute_penalty(negative_scores.T.index_select(0, owner) - positive_scores)
        return (image_penalty + sentence_penalty).mean()

    def compute_penalty(self, score_differences: Tensor) -> Tensor:
        """Return each positive pair's penalty [N].

        `score_differences` [N, candidates] is negative score - positive score, or minus infinity for a candidate that
        is not a negative sample.
        """
        raise NotImplementedError


@register("ranking_loss", "margin")
class SummedMarginLoss(RankingLoss):
    """The hinge loss of Karpathy and Fei-Fei (2015): the sum of max(0, negative - positive + `margin`)."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.margin = margin

    def compute_penalty(self, score_differences: Tensor) -> Tensor:
        return (score_differences + self.margin).relu().sum(1)


@register("ranking_loss", "hardest")
class HardestMarginLoss(SummedMarginLoss):
    """The hinge loss of the hardest negative sample only, as in VSE++ (Faghri et al., 2018)."""

    def compute_penalty(self, score_differences: Tensor) -> Tensor:
        return (score_differences.amax(1) + self.margin).relu()


@register("ranking_loss", "contrastive")
class ContrastiveLoss(RankingLoss):
    """The cross-entropy of a softmax at `temperature` over the positive pair and its negative samples."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        if temperature <= 0:
            raise UserError(f"ranking_loss.temperature must be above 0; got {temperature}.")
        self.temperature = temperature

    def compute_penalty(self, score_differences: Tensor) -> Tensor:
        # The padded zero is the positive pair's own difference.
        return nn.functional.pad(score_differences / self.temperature, (1, 0)).logsumexp(1)
