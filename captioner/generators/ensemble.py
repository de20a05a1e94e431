"""An ensemble of generators, which is itself a generator."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from captioner.generators.base import Generator, State
from captioner.structures import Captions, Regions


class Ensemble(Generator):
    """Averages the next-token probabilities of `members`, which share a vocabulary and may be of any kinds."""

    def __init__(self, members: Sequence[Generator]) -> None:
        super().__init__()
        self.members = list(members)
        self.reads_boxes = any(member.reads_boxes for member in members)
        self._registered = nn.ModuleList(members)

    def start(self, regions: Regions) -> State:
        return _merge_states([member.start(regions) for member in self.members])

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        outputs = [member.step(tokens, _get_member_state(state, index)) for index, member in enumerate(self.members)]
        log_probabilities = self._average_probabilities(logits for logits, _ in outputs)
        return log_probabilities, _merge_states([member_state for _, member_state in outputs])

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        return self._average_probabilities(member(regions, captions) for member in self.members)

    def _average_probabilities(self, member_logits: Iterable[Tensor]) -> Tensor:
        """Return the log of the mean probabilities. Members are consumed one by one, which bounds the memory."""
        total = reduce(torch.add, (logits.float().softmax(-1) for logits in member_logits))
        return total.clamp(min=torch.finfo(total.dtype).tiny).log() - math.log(len(self.members))


def iterate_weighted_members(generator: Generator, weight: float = 1.0) -> Iterator[tuple[float, Generator]]:
    """Yield each single generator within `generator`, preceded by its share of `weight`. Ensembles may be nested."""
    if isinstance(generator, Ensemble):
        for member in generator.members:
            yield from iterate_weighted_members(member, weight / len(generator.members))
    else:
        yield weight, generator


def _merge_states(states: Sequence[State]) -> State:
    """Return one state in which each tensor's name is prefixed with its member's index."""
    return State(
        *(
            {f"{index}/{name}": tensor for index, group in enumerate(groups) for name, tensor in group.items()}
            for groups in zip(*states, strict=True)
        )
    )


def _get_member_state(state: State, index: int) -> State:
    prefix = f"{index}/"
    return State(
        *(
            {name.removeprefix(prefix): tensor for name, tensor in group.items() if name.startswith(prefix)}
            for group in state
        )
    )
