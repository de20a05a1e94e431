"""The multimodal deep Boltzmann machine."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from captioner.boltzmann.base import (
    FEATURES,
    JOINT,
    LAYERS,
    M1,
    M2,
    PRETRAINING_LEVELS,
    T1,
    T2,
    WORDS,
    BoltzmannMachine,
    InferenceResult,
    State,
    get_layer_path,
    require_at_least,
)
from captioner.boltzmann.units import count_words, sample_bernoulli
from captioner.errors import UserError
from captioner.registry import register
from captioner.runtime.devices import disable_gradients
from captioner.runtime.distributed import DistributedContext

EVEN_LAYERS, ODD_LAYERS = LAYERS[::2], LAYERS[1::2]  # the layers of each set are independent given the other set


@register("boltzmann", "dbm")
class DeepBoltzmannMachine(BoltzmannMachine):
    """An undirected model whose energy is the sum of those of its six RBMs (Srivastava and Salakhutdinov, 2012).

    In pretraining, m1, m2, t2 and t1 receive input from one neighbor, and double it, including the bias. So the bottom
    RBMs double upward, the top one downward, and the middle ones in both directions, which is equivalent to halving
    their weights afterwards. In the stacked model, a layer receives the mean of its two pretrained inputs and biases.

    Joint training runs `mean_field_steps` on the data, and `gibbs_steps` on each of `chains` persistent Gibbs chains.

    Departure: at each step, a chain restarts from a training example with probability `restart`. Otherwise most chains
    are absorbed by a bag that repeats one word L times.
    """

    chains: Tensor  # [chains, sum(layer_widths)]

    def __init__(self, mean_field_steps: int, chains: int, gibbs_steps: int, restart: float, **options: Any) -> None:
        super().__init__(**options)
        require_at_least(1, mean_field_steps=mean_field_steps, chains=chains, gibbs_steps=gibbs_steps)
        if not 0 <= restart <= 1:
            raise UserError(f"boltzmann.restart must be a probability from 0 to 1; got {restart}.")
        self.mean_field_steps, self.gibbs_steps, self.restart = mean_field_steps, gibbs_steps, restart
        self.layer_widths = [layer.width for layer in self.layers]
        self.register_buffer("chains", torch.zeros(chains, sum(self.layer_widths)))

    def get_input_gain(self, layer: int) -> int:
        return 1 if layer in (FEATURES, JOINT, WORDS) else 2

    def update_layers(self, state: State, layers: Sequence[int], length: Tensor, sample: bool = False) -> State:
        """Return `state` after updating `layers` in order: with mean-field updates, or Gibbs sampling if `sample`."""
        state = dict(state)
        for layer in layers:
            units, total_input = self.layers[layer], self.compute_total_input(layer, state)
            state[layer] = (units.sample_values if sample else units.compute_mean)(total_input, length)
        return state

    def infer_posterior(self, visible: State, step_count: int) -> State:
        """Return the means after `step_count` mean-field sweeps, with both `visible` layers clamped."""
        update_order = (JOINT, *(M1, T1, M2, T2, JOINT) * step_count)
        return self.update_layers(self.run_bottom_up(visible), update_order, self.word_count_units.mean_length)

    def infer_missing_modality(self, clamped_layer: int, values: Tensor) -> InferenceResult:
        path = get_layer_path(clamped_layer)
        # Each sweep begins with the missing modality, whose final update is left to the caller.
        update_order = (path[-1], *path[1:-1]) * self.inference_steps
        initial_state = self.run_feedforward(path[:-1], values)
        state = self.update_layers(initial_state, update_order, self.word_count_units.mean_length)
        return InferenceResult(state[JOINT], self.compute_total_input(path[-1], state))

    def sample_features(self, counts: Tensor) -> Iterator[Tensor]:
        state, length = {WORDS: counts}, count_words(counts)
        for layer in LAYERS[:-1]:
            zero_input = counts.new_zeros(len(counts), self.layer_widths[layer])
            state[layer] = self.layers[layer].sample_values(zero_input, length)
        while True:
            yield self.compute_total_input(FEATURES, state)
            state = self.update_layers(state, get_layer_path(WORDS)[1:], length, sample=True)

    def compute_joint_loss(self, visible: State, distributed: DistributedContext) -> Tensor:
        """Return a loss whose gradient, chain statistics - data statistics, estimates that of -(mean-field bound).

        Each rank advances its shard of the chains, and every rank stores all of them. So DDP's buffer broadcast changes
        nothing, the checkpoint of rank 0 has every chain, and a run can resume with a different world size.
        """
        if len(self.chains) < distributed.world_size:
            raise UserError(
                f"boltzmann.chains must be at least the world size, {distributed.world_size}; got {len(self.chains)}."
            )
        with disable_gradients(self.chains):
            data_state = self.infer_posterior(visible, self.mean_field_steps)
            local_chains = self.chains.tensor_split(distributed.world_size)[distributed.rank]
            chain_state = self._restart_chains(local_chains, data_state)
            length = count_words(chain_state[WORDS])
            update_order = (*EVEN_LAYERS, *ODD_LAYERS) * self.gibbs_steps
            chain_state = self.update_layers(chain_state, update_order, length, sample=True)
            self.chains.copy_(distributed.all_gather_rows(torch.cat([chain_state[layer] for layer in LAYERS], dim=1)))
            # Means have the same expectation as samples, and less variance.
            model_state = self.update_layers(chain_state, ODD_LAYERS, length)
        data_energy = distributed.all_gather_rows(self.compute_energy(data_state)).mean()
        return data_energy - distributed.all_gather_rows(self.compute_energy(model_state)).mean()

    def _restart_chains(self, chains: Tensor, data_state: State) -> State:
        """Return the state of `chains`, with each restarted from `data_state` with probability `restart`.

        All chains restart at the first step of joint training, and so do the zeroed chains of an export.
        """
        row_indices = torch.arange(len(chains), device=chains.device) % len(data_state[WORDS])
        initial_values = [data_state[layer][row_indices] for layer in LAYERS]
        for layer in LAYERS[1:-1]:
            initial_values[layer] = sample_bernoulli(initial_values[layer])
        is_restarted = (torch.rand_like(chains[:, :1]) < self.restart) | (self.training_stage < len(PRETRAINING_LEVELS))
        is_restarted |= ~chains.any(1, keepdim=True)
        chains = torch.where(is_restarted, torch.cat(initial_values, dim=1), chains)
        return dict(enumerate(chains.split(self.layer_widths, dim=1)))
