"""Boltzmann machines against exact enumeration. Each sampled estimate has a tolerance of 5 or more standard errors."""

from itertools import islice, pairwise

import pytest
import torch
from torch.testing import assert_close

from captioner.boltzmann.base import FEATURES, JOINT, LAYERS, LINKS, M1, M2, PRETRAINING_LEVELS, T1, T2, WORDS
from captioner.boltzmann.dbm import EVEN_LAYERS, ODD_LAYERS
from captioner.boltzmann.dbn import DIRECTED_LINKS, TOP_LINKS
from captioner.runtime.distributed import DistributedContext
from tests.boltzmann.oracle import (
    ALL_BAGS,
    DATA,
    HIDDEN_LAYERS,
    LENGTH,
    build_small_machine,
    compute_factorized_log_probability,
    compute_flat_gradient,
    compute_log_likelihood,
    compute_log_weight,
    compute_variational_bound,
    enumerate_binary_states,
    enumerate_model_states,
    repeat_state,
)

SAMPLE_COUNT = 20_000
SINGLE_PROCESS = DistributedContext(torch.device("cpu"))
LENGTH_TENSOR = torch.tensor([[float(LENGTH)]])
JOINT_STAGE = len(PRETRAINING_LEVELS)


def compute_frequencies(samples, values):
    """Return the fraction of the rows of `samples` that equal each row of `values`."""
    return (samples[:, None] == values).all(2).float().mean(0)


@pytest.mark.parametrize("layer", LAYERS)
@torch.no_grad()
def test_conditional_distribution_matches_energy(layer):
    machine = build_small_machine(seed=layer)
    state = DATA | {hidden: torch.randint(2, (1, 2)).float() for hidden in HIDDEN_LAYERS}
    grid = torch.cartesian_prod(*[torch.linspace(-9, 9, 91)] * 2)
    values = grid if layer == FEATURES else ALL_BAGS if layer == WORDS else enumerate_binary_states([layer])[layer]
    expected = compute_log_weight(machine, repeat_state(state, len(values)) | {layer: values}).log_softmax(0)
    units, total_input = machine.layers[layer], machine.compute_total_input(layer, state)

    assert_close(units.compute_mean(total_input, LENGTH_TENSOR)[0], expected.exp() @ values, atol=1e-4, rtol=0)
    log_coefficient = -(values + 1).lgamma().sum(1) if layer == WORDS else 0
    actual = log_coefficient - units.compute_negative_log_likelihood(total_input.expand(len(values), -1), values)
    assert_close(actual.log_softmax(0), expected, atol=1e-3, rtol=0)
    samples = units.sample_values(total_input.expand(SAMPLE_COUNT, -1), LENGTH_TENSOR)
    if layer == FEATURES:
        assert_close(samples.mean(0), expected.exp() @ values, atol=0.04, rtol=0)
        assert_close(samples.T.cov(), torch.eye(2), atol=0.06, rtol=0)
    else:
        assert_close(compute_frequencies(samples, values), expected.exp(), atol=0.02, rtol=0)


def test_sampled_word_counts_sum_to_row_length():
    units, length = build_small_machine().word_count_units, torch.tensor([[0.0], [1.0], [7.0]])
    assert_close(units.sample_values(torch.zeros(3, 3), length).sum(1, keepdim=True), length)
    assert not units.sample_values(torch.zeros(1, 3), length[:1]).any()


@torch.no_grad()
def test_gibbs_frequencies_match_exact_marginals():
    machine = build_small_machine()
    states, log_weights = enumerate_model_states(machine)
    chains = repeat_state(DATA | {layer: torch.zeros(1, 2) for layer in HIDDEN_LAYERS}, SAMPLE_COUNT)
    chains = machine.update_layers(chains, (*EVEN_LAYERS, *ODD_LAYERS) * 25, LENGTH_TENSOR, sample=True)
    for layers in [*pairwise(LAYERS[1:]), (M1, WORDS)]:
        values, indices = torch.cat([states[layer] for layer in layers], 1).unique(dim=0, return_inverse=True)
        expected = torch.zeros(len(values)).index_add(0, indices, log_weights.softmax(0))
        samples = torch.cat([chains[layer] for layer in layers], 1)
        assert_close(compute_frequencies(samples, values), expected, atol=0.02, rtol=0)
    assert_close(chains[FEATURES].mean(0), log_weights.softmax(0) @ states[FEATURES], atol=0.06, rtol=0)


@torch.no_grad()
def test_sampled_features_match_exact_mean_given_words():
    machine = build_small_machine()
    states, log_weights = enumerate_model_states(machine, DATA[WORDS])
    features = next(islice(machine.sample_features(DATA[WORDS].expand(SAMPLE_COUNT, -1)), 25, None))
    assert_close(features.mean(0), log_weights.softmax(0) @ states[FEATURES], atol=0.04, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_mean_field_bound_increases_to_local_maximum_below_likelihood(seed):
    machine = build_small_machine(weight_std=1.5, seed=seed)
    bounds = [compute_variational_bound(machine, machine.infer_posterior(DATA, steps)) for steps in (0, 1, 2, 3, 40)]
    assert all(before <= after + 1e-5 for before, after in pairwise(bounds))
    assert bounds[0] < bounds[-1] < compute_log_likelihood(machine)
    means = machine.infer_posterior(DATA, 40)
    for _ in range(5):
        perturbed = {layer: (means[layer].logit() + 0.2 * torch.randn(1, 2)).sigmoid() for layer in HIDDEN_LAYERS}
        assert compute_variational_bound(machine, perturbed) < bounds[-1]


@pytest.mark.parametrize("clamped_layer", [FEATURES, WORDS])
@torch.no_grad()
def test_inferred_modality_approximates_exact_mean(clamped_layer):
    machine = build_small_machine(weight_std=0.5, inference_steps=30)
    result = machine.infer_missing_modality(clamped_layer, DATA[clamped_layer])
    if clamped_layer == WORDS:
        states, log_weights = enumerate_model_states(machine, DATA[WORDS])
        missing_layer, actual = FEATURES, result.missing_input
    else:
        states, _ = enumerate_model_states(machine)
        states[FEATURES] = DATA[FEATURES].expand(len(states[WORDS]), -1)
        log_weights = compute_log_weight(machine, states)
        missing_layer, actual = WORDS, machine.word_count_units.compute_mean(result.missing_input, LENGTH_TENSOR)
    assert_close(actual[0], log_weights.softmax(0) @ states[missing_layer], atol=0.1, rtol=0)
    assert_close(result.joint_means[0], log_weights.softmax(0) @ states[JOINT], atol=0.02, rtol=0)


@pytest.mark.parametrize("weight_std", [0.3, 1.0])
def test_joint_gradient_matches_gradient_of_exact_bound(weight_std):
    machine = build_small_machine(
        weight_std=weight_std, chains=SAMPLE_COUNT, gibbs_steps=1, restart=0.0, mean_field_steps=20
    )
    for _ in range(20):  # each call runs one Gibbs sweep, so the chains mix only if they persist
        loss = machine.compute_joint_loss(DATA, SINGLE_PROCESS)
        machine.training_stage.fill_(JOINT_STAGE)
    actual = compute_flat_gradient(-loss, machine)
    expected = compute_flat_gradient(compute_variational_bound(machine, machine.infer_posterior(DATA, 20)), machine)
    assert expected.abs().max() > 0.5
    assert_close(actual, expected, atol=0.06, rtol=0)
    if weight_std < 1:  # with small weights the bound is tight
        assert_close(actual, compute_flat_gradient(compute_log_likelihood(machine), machine), atol=0.08, rtol=0)


@pytest.mark.parametrize(("stage", "expected_fraction"), [(JOINT_STAGE - 1, 1.0), (JOINT_STAGE, 0.25)])
def test_chains_all_start_from_data_and_then_restart_with_configured_probability(stage, expected_fraction):
    machine = build_small_machine(chains=SAMPLE_COUNT, restart=0.25)
    machine.chains[:, -1] = 1  # zeroed chains always restart, and a chain keeps its bag length until it does
    machine.training_stage.fill_(stage)
    machine.compute_joint_loss(DATA, SINGLE_PROCESS)
    is_restarted = machine.chains[:, -3:].sum(1) == LENGTH
    assert is_restarted.float().mean().item() == pytest.approx(expected_fraction, abs=0.02)


@pytest.mark.parametrize("kind", ["dbm", "dbn"])
@pytest.mark.parametrize("level", range(3))
def test_pretraining_gradient_matches_expected_cd1_with_scaled_inputs(kind, level):
    machine, links = build_small_machine(kind), PRETRAINING_LEVELS[level]
    if kind == "dbn":
        machine.recognition.load_state_dict(machine.rbms[:4].state_dict())
    upward_gain, downward_gain = [(2, 1), (2, 2), (1, 2)][level] if kind == "dbm" else (1, 1)

    def compute_upper_means(state, links, gain):
        inputs = {}
        for lower, upper in links:
            inputs[upper] = inputs.get(upper, 0) + machine.get_rbm(lower, upper).compute_upper_input(state[lower])
        return {layer: machine.layers[layer].compute_mean(gain * inputs[layer], LENGTH_TENSOR) for layer in inputs}

    with torch.no_grad():
        data = dict(DATA)
        for lower_links in PRETRAINING_LEVELS[:level]:
            data |= compute_upper_means(data, lower_links, 2 if kind == "dbm" else 1)
        hidden_means = compute_upper_means(data, links, upward_gain)
        hidden_states = enumerate_binary_states(list(hidden_means))
        probabilities = compute_factorized_log_probability(hidden_means, hidden_states).exp()
        reconstructions = {}
        for lower, upper in links:
            lower_input = downward_gain * machine.get_rbm(lower, upper).compute_lower_input(hidden_states[upper])
            reconstructions[lower] = machine.layers[lower].compute_mean(lower_input, LENGTH_TENSOR)
        reconstructions |= compute_upper_means(reconstructions, links, upward_gain)
    expected_loss = (
        probabilities @ compute_log_weight(machine, reconstructions, links)
        - compute_log_weight(machine, data | hidden_means, links)[0]
    )
    loss, error = machine.compute_pretraining_loss(level, repeat_state(DATA, SAMPLE_COUNT), 1)
    actual = compute_flat_gradient(loss.mean(), machine.rbms)
    assert_close(actual, compute_flat_gradient(expected_loss, machine.rbms), atol=0.04, rtol=0)
    squared_errors = sum((reconstructions[lower] - data[lower]).square().sum(1) for lower, _ in links)
    assert error.mean().item() == pytest.approx((probabilities @ squared_errors).item(), rel=0.05)


@pytest.mark.parametrize("layer", [M1, M2, T2, T1])
@torch.no_grad()
def test_stacked_layer_input_is_mean_of_pretrained_inputs(layer):
    machine, state = build_small_machine(), DATA | {hidden: torch.rand(1, 2) for hidden in HIDDEN_LAYERS}
    pretrained_inputs = [
        machine.get_input_gain(layer) * machine.compute_total_input(layer, {neighbor: state[neighbor]})
        for neighbor in (layer - 1, layer + 1)
    ]
    assert_close(machine.compute_total_input(layer, state), sum(pretrained_inputs) / 2)


def test_wake_sleep_gradient_matches_exact_terms():
    machine = build_small_machine("dbn", weight_std=0.7, gibbs_steps=15)
    loss = machine.compute_joint_loss(repeat_state(DATA, 2 * SAMPLE_COUNT), SINGLE_PROCESS)
    actual = compute_flat_gradient(loss, machine)

    def sum_log_conditionals(states, pairs):
        """Return the sum of log p(layer | neighbor) over the (neighbor, layer) `pairs`."""
        total = 0
        for neighbor, layer in pairs:
            total_input = machine.compute_total_input(layer, {neighbor: states[neighbor]})
            total = total - machine.layers[layer].compute_negative_log_likelihood(total_input, states[layer])
        return total

    recognition_pairs, generative_pairs = DIRECTED_LINKS, [link[::-1] for link in DIRECTED_LINKS]
    wake_states = enumerate_binary_states([M1, M2, T2, T1])
    wake_states |= repeat_state(DATA, len(wake_states[M1]))
    wake_probabilities = sum_log_conditionals(wake_states, recognition_pairs).exp().detach()
    top_log_weights = [
        compute_log_weight(machine, wake_states | {JOINT: joint[None]}, TOP_LINKS)
        for joint in enumerate_binary_states([JOINT])[JOINT]
    ]
    top_log_partition = compute_log_weight(machine, enumerate_binary_states([M2, JOINT, T2]), TOP_LINKS).logsumexp(0)
    top_log_prior = torch.stack(top_log_weights).logsumexp(0) - top_log_partition
    wake_term = wake_probabilities @ (top_log_prior + sum_log_conditionals(wake_states, generative_pairs))

    with torch.no_grad():
        sleep_states = enumerate_model_states(machine)[0]
        log_weights = compute_log_weight(machine, sleep_states, TOP_LINKS) - (sleep_states[WORDS] + 1).lgamma().sum(1)
        log_weights += sum_log_conditionals(sleep_states, [pair for pair in generative_pairs if FEATURES not in pair])
    sleep_term = 0
    for shift in torch.cat([torch.eye(2), -torch.eye(2)]) * 2**0.5:  # sigma points with a unit Gaussian's moments
        shifted_states = sleep_states | {FEATURES: sleep_states[FEATURES] + shift}
        sleep_term += log_weights.softmax(0) @ sum_log_conditionals(shifted_states, recognition_pairs) / 4
    assert_close(actual, compute_flat_gradient(-wake_term - sleep_term, machine), atol=0.04, rtol=0)


@pytest.mark.parametrize("kind", ["dbm", "dbn"])
def test_only_current_stage_weights_have_gradients_under_autocast(kind):
    machine, data = build_small_machine(kind), repeat_state(DATA, 50)
    for stage, stage_links in enumerate([*PRETRAINING_LEVELS, LINKS]):
        machine.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            if stage < JOINT_STAGE:
                loss = machine.compute_pretraining_loss(stage, data, 1)[0]
            else:
                loss = machine.compute_joint_loss(data, SINGLE_PROCESS)
        loss.mean().backward()
        for link in LINKS:
            for upward in (False, True):
                assert (machine.get_rbm(*link, upward).weight.grad is not None) == (link in stage_links)


@pytest.mark.parametrize("kind", ["dbm", "dbn"])
def test_prediction_loss_trains_cross_modal_inference(kind):
    machine = build_small_machine(kind, weight_std=0.5, hidden=8, joint=8)
    pairs = {FEATURES: torch.tensor([[2.0, -1], [-2, 1]]), WORDS: torch.tensor([[2.0, 0, 0], [0, 1, 1]])}
    optimizer = torch.optim.Adam(machine.parameters(), 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        machine.compute_prediction_loss(pairs, pairs[WORDS]).mean().backward()
        optimizer.step()
    assert_close(machine.infer_missing_modality(WORDS, pairs[WORDS]).missing_input, pairs[FEATURES], atol=0.2, rtol=0)
    word_input = machine.infer_missing_modality(FEATURES, pairs[FEATURES]).missing_input
    assert_close(machine.word_count_units.compute_probabilities(word_input), pairs[WORDS] / 2, atol=0.1, rtol=0)
