"""Self-critical sequence training (Rennie et al., 2017)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from captioner.data.batching import EncodedSplit
from captioner.decoding.beam import BeamSearch
from captioner.decoding.sampling import Sampling
from captioner.errors import UserError
from captioner.metrics.cider import CiderD
from captioner.metrics.ngrams import Tokens
from captioner.metrics.references import References
from captioner.model.model import Model
from captioner.nn.cuda_graphs import CapturedLoss, can_capture
from captioner.registry import register
from captioner.runtime.devices import disable_gradients
from captioner.structures import Captions
from captioner.text.vocabulary import END, PAD
from captioner.training.objectives import Objective, Step
from captioner.training.objectives.padded_losses import compute_sample_losses, sum_policy_losses

_END_WORD = "<END>"  # distinct from every word, which is lowercase


class CiderReward:
    """CIDEr-D against the references of `data`, whose n-grams are counted once.

    It compares the words of the decoded text, or the token ids if they are those words.

    With `end_token`, END counts as a word. Without it the reward cannot distinguish "a dog with a" from the prefix of a
    good caption, and models learn to emit such truncated captions.
    """

    def __init__(self, data: EncodedSplit, end_token: bool) -> None:
        self.vocabulary, self.ignored_ids = data.vocabulary, {PAD} if end_token else {PAD, END}
        self.end_words = [_END_WORD] if end_token else []
        references: list[list[Tokens]]
        if data.vocabulary.scores_words:
            references = [[words + self.end_words for words in image] for image in data.split.words_by_image]
        else:
            references = [[self._get_scored_tokens(ids) for ids in image] for image in data.encode_references()]
        self.metric = CiderD(References(references))

    def __call__(self, tokens: Tensor, image_indices: Sequence[int]) -> Tensor:
        """Return the rewards [B, K] of the captions `tokens` [B, K, T] of the training images at `image_indices`."""
        captions = [self._get_scored_tokens(row) for row in tokens.flatten(0, 1).tolist()]
        comparison = self.metric.references.compare(captions, [index for index in image_indices for _ in tokens[0]])
        return torch.from_numpy(self.metric.statistics(comparison)).float().view(tokens.shape[:2]).to(tokens.device)

    def _get_scored_tokens(self, ids: Sequence[int]) -> Tokens:
        if self.vocabulary.scores_words:
            return [*map(str, self.vocabulary.get_scored_tokens(ids)), *self.end_words]
        return [index for index in ids if index not in self.ignored_ids]


@register("objective", "self_critical")
class SelfCriticalObjective(Objective):
    """-(reward - baseline) log p(caption), over `samples` sampled captions per image.

    The baseline is the greedy caption's reward, or the mean reward of the image's other samples (Luo, 2020).
    Samples have at most `max_length` tokens. `end_token` is passed to `CiderReward`.
    """

    needs = "generator"

    def __init__(self, samples: int, baseline: str, end_token: bool, max_length: int) -> None:
        super().__init__()
        if baseline not in ("greedy", "mean") or (baseline == "mean" and samples < 2):
            raise UserError(
                "objectives.self_critical.baseline must be greedy, or mean with 2 or more samples; "
                f"got baseline={baseline!r} and samples={samples}."
            )
        self.sampling = Sampling(samples, seed=None, max_length=max_length)
        self.greedy = BeamSearch(1, max_length=max_length) if baseline == "greedy" else None
        self.end_token = end_token

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        self.reward = CiderReward(data, self.end_token)
        assert model.generator is not None
        self.captured_loss = CapturedLoss(
            model.generator, partial(sum_policy_losses, max_length=self.sampling.max_length)
        )

    def forward(self, model: Model, step: Step) -> Tensor:
        generator, sample_count = model.generator, self.sampling.width
        assert generator is not None
        # No dropout: the gradient must be that of the distribution which the samples came from.
        generator.eval()
        with disable_gradients(step.regions.boxes):
            tokens = self.sampling(generator, step.regions, keep=sample_count).tokens
            rewards = self.reward(tokens, step.images)
            if self.greedy is None:
                baseline = (rewards.sum(1, keepdim=True) - rewards) / (sample_count - 1)
            else:
                baseline = self.reward(self.greedy(generator, step.regions).tokens, step.images)
        owner = torch.arange(len(tokens), device=tokens.device).repeat_interleave(sample_count)
        samples, advantages = Captions(tokens.flatten(0, 1), owner), (rewards - baseline).flatten()
        if step.use_cuda_graphs and can_capture(generator, step.regions.features):
            losses = self.captured_loss(*step.regions, *samples, advantages)[None]
        else:
            losses = compute_sample_losses(generator, step.regions, samples, self.sampling.max_length)
            losses = advantages[samples.get_token_indices()[0]] * losses
        generator.train()
        step.logged["reward"] = step.distributed.all_gather_rows(rewards).mean()
        loss_sum = step.distributed.all_gather_rows(losses).sum()
        return loss_sum / (sample_count * sum(step.distributed.all_gather_counts(len(tokens))))
