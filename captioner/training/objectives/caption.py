"""The teacher-forced cross-entropy of the generator."""

from functools import partial

import torch
from torch import Tensor

from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.model.model import Model
from captioner.nn.cross_entropy import compute_cross_entropy
from captioner.nn.cuda_graphs import CapturedLoss, can_capture
from captioner.registry import register
from captioner.runtime.devices import disable_gradients
from captioner.structures import Captions
from captioner.text.vocabulary import SPECIAL_TOKENS
from captioner.training.objectives import Objective, Step
from captioner.training.objectives.padded_losses import pad_captions, sum_caption_losses


@register("objective", "caption")
class CaptionObjective(Objective):
    """The generator's cross-entropy per token.

    With scheduled sampling (Bengio et al., 2015), each input token is replaced by the generator's own sample with a
    probability that rises linearly from 0 to `scheduled_sampling` over the run. The samples come from one
    teacher-forced pass (Duckworth et al., 2019), so this works for any generator.
    """

    needs = "generator"

    def __init__(self, label_smoothing: float, scheduled_sampling: float) -> None:
        super().__init__()
        if not (0 <= label_smoothing < 1 and 0 <= scheduled_sampling <= 1):
            raise UserError(
                "objectives.caption.label_smoothing must be in [0, 1) and scheduled_sampling in [0, 1]; "
                f"got {label_smoothing} and {scheduled_sampling}."
            )
        self.label_smoothing, self.scheduled_sampling = label_smoothing, scheduled_sampling

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        assert model.generator is not None
        self.captured_loss = CapturedLoss(
            model.generator, partial(sum_caption_losses, label_smoothing=self.label_smoothing)
        )

    def forward(self, model: Model, step: Step) -> Tensor:
        assert model.generator is not None
        captions = self._sample_inputs(model.generator, step) if self.scheduled_sampling else step.captions
        if step.use_cuda_graphs and can_capture(model.generator, step.regions.features):
            inputs = pad_captions(captions, len(step.images))
            targets = pad_captions(step.captions, len(step.images)).tokens if self.scheduled_sampling else inputs.tokens
            total = self.captured_loss(*step.regions, *inputs, targets)
            local_sums = torch.stack([total, captions.mask.sum()])
            total, token_count = step.distributed.all_gather_rows(local_sums[None]).sum(0)
            return total / token_count
        targets = step.captions.tokens[captions.mask]
        losses = compute_cross_entropy(model.generator(step.regions, captions), targets, self.label_smoothing)
        return step.distributed.all_gather_rows(losses).mean()

    def _sample_inputs(self, generator: Generator, step: Step) -> Captions:
        """Return the captions of `step` with some tokens replaced by the generator's own samples."""
        captions, mask = step.captions, step.captions.mask
        targets = captions.tokens[mask]
        probability = self.scheduled_sampling * step.completed_fraction
        is_replaced = torch.rand(len(targets), device=targets.device) < probability
        with disable_gradients(step.regions.boxes):
            logits = generator(step.regions, captions)[is_replaced, len(SPECIAL_TOKENS) :].float()
        inputs = targets.masked_scatter(is_replaced, len(SPECIAL_TOKENS) + logits.softmax(-1).multinomial(1))
        return captions._replace(tokens=captions.tokens.masked_scatter(mask, inputs))
