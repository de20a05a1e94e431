"""Boltzmann machines small enough to enumerate, and their exact distributions, computed from the raw weights."""

import itertools
import math
from functools import cache

import torch

from captioner.boltzmann.base import FEATURES, LAYERS, LINKS, M1, WORDS
from captioner.config.composition import compose
from captioner.registry import build_component
from captioner.text.vocabulary import Vocabulary

ACTIVITY, LENGTH, MEAN_LENGTH = 0.3, 3, 2.0
FREQUENCIES = torch.tensor([0.5, 0.3, 0.2])
HIDDEN_LAYERS = LAYERS[1:-1]
ALL_BAGS = torch.tensor([bag for bag in itertools.product(range(LENGTH + 1), repeat=3) if sum(bag) == LENGTH]).float()
DATA = {FEATURES: torch.tensor([[0.8, -1.3]]), WORDS: torch.tensor([[0.0, 2.0, 1.0]])}


@cache
def get_default_options(kind):
    return compose("train", [f"boltzmann={kind}"]).boltzmann.to_dict()


def build_small_machine(kind="dbm", weight_std=1.0, seed=0, **options):
    """Return a machine with two units per layer, three content words, and random weights and biases."""
    spec = get_default_options(kind) | {"hidden": 2, "joint": 2, "activity": ACTIVITY} | options
    machine = build_component("boltzmann", spec, vocabulary=Vocabulary(["cat", "the", "dog", "hat"]), feature_width=2)
    machine.word_count_units.frequencies.copy_(FREQUENCIES)
    machine.word_count_units.mean_length.fill_(MEAN_LENGTH)
    torch.manual_seed(seed)
    for name, parameter in machine.named_parameters():
        parameter.data.normal_(std=weight_std if name.endswith("weight") else 0.5)
    return machine


def repeat_state(state, count):
    return {layer: values.expand(count, -1) for layer, values in state.items()}


def enumerate_binary_states(layers):
    bits = torch.tensor(list(itertools.product([0.0, 1.0], repeat=2 * len(layers))))
    return dict(zip(layers, bits.split(2, dim=1), strict=True))


def subtract_offset(layer, values):
    return values - (0 if layer == FEATURES else LENGTH * FREQUENCIES if layer == WORDS else ACTIVITY)


def compute_log_weight(machine, state, links=LINKS):
    """Return -E of `state` over the layers of `links`, plus the log multinomial coefficient of the word counts."""
    total = 0
    for lower, upper in links:
        rbm = machine.get_rbm(lower, upper)
        v, h = subtract_offset(lower, state[lower]), subtract_offset(upper, state[upper])
        bias_factor = LENGTH / MEAN_LENGTH if lower == WORDS else 1
        total = total + ((h @ rbm.weight) * v).sum(1) + v @ rbm.lower_bias + bias_factor * h @ rbm.upper_bias
    for layer in {layer for link in links for layer in link}:
        values = state[layer]
        if layer == FEATURES:
            total = total - values.square().sum(1) / 2
        elif layer == WORDS:
            total = total + values @ FREQUENCIES.log() + math.lgamma(LENGTH + 1) - (values + 1).lgamma().sum(1)
        else:
            total = total + values.sum(1) * math.log(ACTIVITY / (1 - ACTIVITY))
    return total


def enumerate_model_states(machine, bags=ALL_BAGS):
    """Return every state of the discrete layers, with the features at their conditional mean, and its log-weight.

    The features are a unit Gaussian around that mean, so their integral is the peak value times a constant.
    """
    hidden_states = enumerate_binary_states(HIDDEN_LAYERS)
    states = {layer: values.repeat(len(bags), 1) for layer, values in hidden_states.items()}
    states[WORDS] = bags.repeat_interleave(len(hidden_states[M1]), dim=0)
    rbm = machine.get_rbm(FEATURES, M1)
    states[FEATURES] = subtract_offset(M1, states[M1]) @ rbm.weight + rbm.lower_bias
    return states, compute_log_weight(machine, states) + math.log(2 * math.pi)


def compute_log_partition(machine):
    return enumerate_model_states(machine)[1].logsumexp(0)


def enumerate_clamped_states(machine):
    """Return every hidden state with the visible layers clamped to DATA, and its log-weight."""
    hidden_states = enumerate_binary_states(HIDDEN_LAYERS)
    states = hidden_states | repeat_state(DATA, len(hidden_states[M1]))
    return states, compute_log_weight(machine, states)


def compute_log_likelihood(machine):
    return enumerate_clamped_states(machine)[1].logsumexp(0) - compute_log_partition(machine)


def compute_factorized_log_probability(means, states):
    """Return the log-probability of each of `states` under independent Bernoulli units with `means`."""
    return sum(torch.where(states[layer] > 0, means[layer], 1 - means[layer]).log().sum(1) for layer in means)


def compute_variational_bound(machine, means):
    """Return E_q[log p(DATA, h) - log q(h)] by enumeration, for the factorized q with `means`."""
    states, log_weights = enumerate_clamped_states(machine)
    log_q = compute_factorized_log_probability({layer: means[layer].detach() for layer in HIDDEN_LAYERS}, states)
    return (log_q.exp() * (log_weights - log_q)).sum() - compute_log_partition(machine)


def compute_flat_gradient(value, module):
    gradients = torch.autograd.grad(value, list(module.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
