"""The chain MRF over a sentence's words, as a differentiable image-sentence score."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.nn.masking import make_additive_mask
from captioner.packing import Packing
from captioner.registry import register


@register("alignment", "mrf")
class ChainMRF(nn.Module):
    """The MRF of Karpathy and Fei-Fei (2015). With a_t the region of word t, and the affinity u_t(i) = v_i . s_t:

        E(a) = sum_t u_t(a_t) + beta * sum_t [a_t = a_{t+1}]

    The score is max_a E(a) if `tau` is 0, and tau * log sum_a exp(E(a) / tau) otherwise. The score of u = 0 is
    subtracted, so that neither the sentence length nor the region count contributes. The gradient with respect to u is
    the best path, or the posterior over each word's region. Both cost O(T R) per image-sentence pair.

    Departure: the paper uses the MRF only after training. Its training score is this one at `beta` 0 and `tau` 0.
    """

    def __init__(self, beta: float, tau: float) -> None:
        super().__init__()
        if not (0 <= beta < math.inf and 0 <= tau < math.inf):
            raise UserError(f"The MRF's beta and tau must be finite and 0 or more; got {beta} and {tau}.")
        self.beta, self.tau = beta, tau

    def forward(self, affinity: Tensor, mask: Tensor, packing: Packing) -> Tensor:
        """Return the scores [N, B], given the packed words' `affinity` [M, R, B] and the region `mask` [B, R].

        Images are the last axis so that reductions over the few regions run across long contiguous rows.
        """
        if self.tau > 0:
            masked_affinity = affinity + make_additive_mask(mask.T.contiguous(), torch.float32)
            return self.tau * packing.sum(self._run_forward_algorithm(masked_affinity, mask.sum(1), packing)[0])
        if not affinity.requires_grad:
            return packing.sum(self._run_viterbi(affinity, mask, packing)[0])
        path, is_boundary = self.find_best_path(affinity, mask, packing)
        path_affinity = affinity.gather(1, path[:, None])[:, 0]
        return packing.sum(path_affinity - self.beta * is_boundary.float())

    @torch.no_grad()
    def find_best_path(self, affinity: Tensor, mask: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        """Return each word's region index [M, B], and whether the next word has a different one [M, B].

        The arguments are those of `forward`.
        """
        return self._trace_back(self._run_viterbi(affinity, mask, packing, keep_all_steps=True)[1])

    @torch.no_grad()
    def infer_path(self, affinity: Tensor, packing: Packing) -> Tensor:
        """Return each word's region index [M], given its `affinity` [M, R] with the regions of one image.

        The result is the best path if `tau` is 0, and a sample from the posterior otherwise.
        """
        affinity, mask = affinity[..., None], affinity.new_ones(1, affinity.shape[1], dtype=torch.bool)
        if not self.tau:
            return self.find_best_path(affinity, mask, packing)[0][:, 0]
        # Backward sampling: a region's probability is its filtered probability, times e^b if the next word has that
        # region. With Gumbel noise added, the argmax of the Viterbi backtrace samples from that distribution.
        log_filtered = torch.cat(self._run_forward_algorithm(affinity, mask.sum(1), packing)[1])
        perturbed = self.tau * (log_filtered - torch.empty_like(log_filtered).exponential_().clamp(min=1e-30).log())
        return self._trace_back((perturbed - perturbed.amax(1, keepdim=True)).split(packing.sizes))[0][:, 0]

    def _trace_back(self, relative_scores: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        next_regions = relative_scores[0].new_empty(0, relative_scores[0].shape[2], dtype=torch.long)
        path, is_boundary = [], []
        for step_scores in reversed(relative_scores):
            # A word takes its highest-scoring region, unless the next word's region scores within beta of it.
            regions = step_scores.max(1).indices
            continuing_count = len(next_regions)
            matches_next = step_scores[:continuing_count].gather(1, next_regions[:, None])[:, 0] >= -self.beta
            regions[:continuing_count] = torch.where(matches_next, next_regions, regions[:continuing_count])
            path.append(regions)
            is_boundary.append(nn.functional.pad(~matches_next, (0, 0, 0, len(regions) - continuing_count)))
            next_regions = regions
        return torch.cat(path[::-1]), torch.cat(is_boundary[::-1])

    def _run_viterbi(
        self, affinity: Tensor, mask: Tensor, packing: Packing, keep_all_steps: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each word's increment of the best score [M, B], and the relative scores r_t of the last or all steps.

        The recursion is d_t(i) = u_t(i) + max(d_{t-1}(i) + beta, max_j d_{t-1}(j)). With beta and the running maximum
        subtracted at each step, it is u_t(i) + max(r_{t-1}(i), -beta), where r_t(i) = d_t(i) - max_j d_t(j).
        """
        additive_mask = make_additive_mask(mask.T.contiguous(), torch.float32)
        increments: list[Tensor] = []
        relative_scores: list[Tensor] = []
        for step_affinity in affinity.split(packing.sizes):
            scores = step_affinity + additive_mask
            if relative_scores and self.beta:
                scores += relative_scores[-1][: len(step_affinity)].clamp(min=-self.beta)
            increments.append(scores.amax(1))
            relative_scores = [*(relative_scores if keep_all_steps else []), scores.sub_(increments[-1][:, None])]
        return torch.cat(increments), relative_scores

    def _run_forward_algorithm(
        self, affinity: Tensor, region_counts: Tensor, packing: Packing
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each word's increment of the log partition function [M, B], and the filtered log-probabilities.

        With b = beta / tau, a region's prior weight is 1 + (e^b - 1) p, where p is its filtered probability at the
        previous word. Dividing by the sum of the weights, R + e^b - 1, subtracts the score of u = 0.
        """
        scaled_beta = self.beta / self.tau
        log_bonus = scaled_beta + math.log(-math.expm1(-scaled_beta)) if scaled_beta else -math.inf  # log(e^b - 1)
        log_counts = region_counts.to(affinity.dtype).log()
        log_normalizer = torch.logaddexp(log_counts, torch.full_like(log_counts, log_bonus))
        log_prior, increments, log_filtered = -log_counts.expand(packing.sizes[0], 1, -1), [], []
        for step_affinity in (affinity / self.tau).split(packing.sizes):
            log_joint = step_affinity + log_prior[: len(step_affinity)]
            increments.append(log_joint.logsumexp(1))
            log_filtered.append(log_joint - increments[-1][:, None])
            log_prior = nn.functional.softplus(log_filtered[-1] + log_bonus) - log_normalizer
        return torch.cat(increments), log_filtered
