"""The multimodal deep belief net."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from captioner.boltzmann.base import (
    FEATURES,
    JOINT,
    LINKS,
    M2,
    PRETRAINING_LEVELS,
    T2,
    WORDS,
    BoltzmannMachine,
    InferenceResult,
    State,
    get_layer_path,
    require_at_least,
)
from captioner.boltzmann.rbm import RBM
from captioner.boltzmann.units import count_words, sample_bernoulli
from captioner.registry import register
from captioner.runtime.devices import disable_gradients
from captioner.runtime.distributed import DistributedContext

DIRECTED_LINKS, TOP_LINKS = LINKS[:-2], PRETRAINING_LEVELS[-1]


@register("boltzmann", "dbn")
class DeepBeliefNet(BoltzmannMachine):
    """An RBM over m2, joint and t2, from which directed layers generate each modality (Hinton et al., 2006).

    Pretraining does not scale any input. The directed links also have recognition weights, which are initialized as
    copies and get the same gradients in pretraining, so the two sets diverge only in contrastive wake-sleep.
    """

    def __init__(self, gibbs_steps: int, **options: Any) -> None:
        super().__init__(**options)
        require_at_least(1, gibbs_steps=gibbs_steps)
        self.gibbs_steps = gibbs_steps
        self.recognition = nn.ModuleList(RBM(self.layers[lower], self.layers[upper]) for lower, upper in DIRECTED_LINKS)
        self.recognition.load_state_dict(self.rbms[: len(DIRECTED_LINKS)].state_dict())

    def get_input_gain(self, layer: int) -> int:
        return 1

    def get_rbm(self, lower: int, upper: int, upward: bool = False) -> RBM:
        if upward and (lower, upper) in DIRECTED_LINKS:
            return self.recognition[DIRECTED_LINKS.index((lower, upper))]  # type: ignore[return-value]
        return super().get_rbm(lower, upper)

    def infer_missing_modality(self, clamped_layer: int, values: Tensor) -> InferenceResult:
        path = get_layer_path(clamped_layer)
        state = self.run_feedforward(path[:5], values)
        known, unknown = path[2], path[4]  # the two lower layers of the top RBM
        for _ in range(self.inference_steps):
            state[JOINT] = self._compute_mean(JOINT, {known: state[known], unknown: state[unknown]})
            state[unknown] = self._compute_mean(unknown, {JOINT: state[JOINT]})
        top_down_state = self.run_feedforward(path[4:-1], state[unknown])
        return InferenceResult(state[JOINT], self.compute_total_input(path[-1], top_down_state))

    def sample_features(self, counts: Tensor) -> Iterator[Tensor]:
        path = get_layer_path(WORDS)
        text_means = self.run_feedforward(path[:3], counts)[T2]
        image_values = self.layers[M2].sample_values(torch.zeros_like(text_means), count_words(counts))
        while True:
            yield self.compute_total_input(FEATURES, self.run_feedforward(path[4:-1], image_values))
            joint_values = sample_bernoulli(self._compute_mean(JOINT, {M2: image_values, T2: text_means}))
            image_values = sample_bernoulli(self._compute_mean(M2, {JOINT: joint_values}))

    def compute_joint_loss(self, visible: State, distributed: DistributedContext) -> Tensor:
        """Return the loss of contrastive wake-sleep.

        In the wake phase, the recognition weights sample the hidden layers, and the generative weights learn to predict
        each layer from the one above. The top RBM learns from that state by `gibbs_steps` of contrastive divergence. In
        the sleep phase, the generative weights sample both modalities from the end of that chain, and the recognition
        weights learn to predict each layer from the one below.
        """
        with disable_gradients(visible[WORDS]):
            wake_state = sleep_state = self.run_bottom_up(visible, sample=True)
            wake_state[JOINT] = self._compute_mean(JOINT, wake_state)
            for _ in range(self.gibbs_steps):
                joint_state = {JOINT: sample_bernoulli(sleep_state[JOINT])}
                sleep_state = {layer: sample_bernoulli(self._compute_mean(layer, joint_state)) for layer in (M2, T2)}
                sleep_state[JOINT] = self._compute_mean(JOINT, sleep_state)
            for lower, upper in reversed(DIRECTED_LINKS):
                lower_input = self.get_rbm(lower, upper).compute_lower_input(sleep_state[upper])
                sleep_state[lower] = self.layers[lower].sample_values(lower_input, count_words(visible[WORDS]))
        loss = self.compute_energy(wake_state, TOP_LINKS) - self.compute_energy(sleep_state, TOP_LINKS)
        for lower, upper in DIRECTED_LINKS:
            loss = loss + self._compute_conditional_loss(lower, upper, wake_state)
            loss = loss + self._compute_conditional_loss(upper, lower, sleep_state)
        return distributed.all_gather_rows(loss).mean()

    def _compute_mean(self, layer: int, state: State) -> Tensor:
        total_input = self.compute_total_input(layer, state)
        return self.layers[layer].compute_mean(total_input, self.word_count_units.mean_length)

    def _compute_conditional_loss(self, layer: int, neighbor: int, state: State) -> Tensor:
        """Return -log p(`layer` | `neighbor`) [B] at `state`."""
        total_input = self.compute_total_input(layer, {neighbor: state[neighbor]})
        return self.layers[layer].compute_negative_log_likelihood(total_input, state[layer])
