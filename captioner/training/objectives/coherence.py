"""Temporal coherence: a penalty on hidden states that change quickly."""

import torch
from torch import Tensor, nn

from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.packing import Packing, Trace
from captioner.registry import register
from captioner.training.objectives import Objective, Step


@register("objective", "coherence")
class CoherenceObjective(Objective):
    """|h_t - h_{t-1}|^2 / D, averaged over adjacent tokens, and summed over the model's recurrent components.

    It runs no forward pass. It reads the hidden states that the preceding objectives have passed through each `Trace`.
    """

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        self.recorded_states: dict[nn.Module, list[tuple[Tensor, Packing]]] = {
            module: [] for module in model.modules() if isinstance(module, Trace)
        }
        if not self.recorded_states:
            raise UserError(
                "The coherence objective needs a recurrent component, and this model has none. "
                "Choose a recurrent generator or encoder, or set objectives.coherence.weight=0."
            )

        # A closure, because deep-copying a model with a bound method as its hook would copy this objective too.
        def record_states(trace: nn.Module, inputs: tuple[Tensor, Packing], states: Tensor) -> None:
            if states.requires_grad and trace in self.recorded_states:
                self.recorded_states[trace].append(inputs)
                # A forward pass that runs after this objective must not count towards the next step.
                states.register_hook(lambda _: self.recorded_states[trace].clear())

        for trace in self.recorded_states:
            trace.register_forward_hook(record_states)

    def forward(self, model: Model, step: Step) -> Tensor:
        if not any(self.recorded_states.values()):
            raise UserError(
                "The coherence objective reads the hidden states of the preceding objectives, and none of them trains "
                "a recurrent component. Enable one that does, or set objectives.coherence.weight=0."
            )
        # Per component: the sum of the squared differences, and the number of pairs.
        sums = torch.zeros(len(self.recorded_states), 2, device=step.captions.tokens.device)
        for index, passes in enumerate(self.recorded_states.values()):
            while passes:
                states, packing = passes.pop()
                previous, current = packing.get_adjacent_pairs(states.float())
                sums[index, 0] += (current - previous).square().mean(1).sum()
                sums[index, 1] += len(current)
        squared_differences, pair_counts = step.distributed.all_gather_rows(sums[None]).sum(0).unbind(1)
        return (squared_differences / pair_counts.clamp(min=1)).sum()
