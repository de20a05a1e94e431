"""The objective for all stages of a Boltzmann machine's training."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from captioner.boltzmann.base import PRETRAINING_LEVELS
from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.registry import register
from captioner.structures import Batch, Captions
from captioner.training.objectives import Objective, Step


@register("objective", "boltzmann")
class BoltzmannObjective(Objective):
    """Pretrains the three levels of RBMs for `pretraining` epochs each, and trains the whole machine for the rest.

    Pretraining uses contrastive divergence with `cd_steps` Gibbs steps. Joint training adds `prediction` times the
    machine's prediction loss. The loss is a surrogate: only its gradient is meaningful. A parameter outside the current
    stage has a gradient of None, so neither momentum nor weight decay updates it.
    """

    needs = "boltzmann_machine"

    def __init__(self, pretraining: Sequence[float], cd_steps: int, prediction: float) -> None:
        super().__init__()
        epochs = pretraining if isinstance(pretraining, Sequence) else ()
        if len(epochs) != len(PRETRAINING_LEVELS) or not all(
            type(count) in (int, float) and count >= 0 for count in epochs
        ):
            raise UserError(
                "objectives.boltzmann.pretraining must list the epochs of three levels, as in [6,6,8]; "
                f"got {pretraining!r}."
            )
        if cd_steps < 1 or prediction < 0:
            raise UserError(
                "objectives.boltzmann.cd_steps must be 1 or more, and prediction 0 or more; "
                f"got {cd_steps} and {prediction}."
            )
        self.stage_end_epochs = list(accumulate(epochs))
        self.cd_steps, self.prediction_weight = cd_steps, prediction

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        machine = model.boltzmann_machine
        if machine is not None and not all(parameter.requires_grad for parameter in machine.parameters()):
            raise UserError(
                "projection=joint freezes the machine. Train that first, with experiment=dbm, and then set "
                "init_from=RUN objectives.boltzmann.weight=0."
            )

    def forward(self, model: Model, step: Step) -> Tensor:
        machine, gather = model.boltzmann_machine, step.distributed.all_gather_rows
        assert machine is not None
        stage = bisect_right(self.stage_end_epochs, step.epoch)
        visible = machine.encode_visible_layers(Batch(step.regions, step.captions))
        if stage < len(PRETRAINING_LEVELS):
            losses, errors = machine.compute_pretraining_loss(stage, visible, self.cd_steps)
            loss, step.logged["reconstruction_error"] = gather(losses).mean(), gather(errors).mean()
        else:
            loss = machine.compute_joint_loss(visible, step.distributed)
            if self.prediction_weight:
                queries = machine.encode_queries(_sample_one_caption_per_image(step.captions, len(step.images)))
                prediction_loss = gather(machine.compute_prediction_loss(visible, queries)).mean()
                loss = loss + self.prediction_weight * prediction_loss
                step.logged["prediction_loss"] = prediction_loss.detach()
        machine.training_stage.fill_(stage)
        step.logged["boltzmann_stage"] = stage
        return loss


def _sample_one_caption_per_image(captions: Captions, image_count: int) -> Tensor:
    """Return the tokens [B, T] of one uniformly sampled caption of each image."""
    starts = torch.searchsorted(captions.owner, torch.arange(image_count + 1, device=captions.owner.device))
    return captions.tokens[starts[:-1] + torch.randint_like(starts[:-1], 2**31) % starts.diff()]
