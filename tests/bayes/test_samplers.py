"""Samplers against known posteriors. Each row of a parameter is an independent chain with its own batches."""

import copy
import math

import pytest
import torch
from torch import nn

from captioner.bayes.fisher import SGFS
from captioner.bayes.hamiltonian import SGHMC
from captioner.bayes.langevin import PSGLD, SGLD
from captioner.config.composition import compose
from captioner.training.batch_schedule import BatchSchedule
from captioner.training.optim.schedule import LearningRateSchedule

EXAMPLE_COUNT, CHAIN_COUNT = 200, 1500
DATA_STDS = torch.tensor([1.0, 2.0])  # around each of two unknown means


def sample_gaussian_posterior(sampler_type, batch_size, prior_std, temperature=1.0, step_count=700, **options):
    """Return the chains' final positions, standardized by the exact posterior's mean and standard deviation."""
    torch.manual_seed(0)
    data = torch.randn(EXAMPLE_COUNT, 2)
    data = 1 + DATA_STDS * (data - data.mean(0)) / data.std(0, correction=0)
    theta = nn.Parameter(torch.zeros(CHAIN_COUNT, 2))
    optimizer = sampler_type([theta], examples=EXAMPLE_COUNT, prior_std=prior_std, temperature=temperature, **options)
    batch_means = data[torch.randint(EXAMPLE_COUNT, (20_000, batch_size))].mean(1)
    batch_means += 1 - batch_means.mean(0)
    for _ in range(step_count):
        theta.grad = (theta.detach() - batch_means[torch.randint(len(batch_means), (CHAIN_COUNT,))]) / DATA_STDS**2
        optimizer.step()
    precision = EXAMPLE_COUNT / DATA_STDS**2 + prior_std**-2
    return (theta.detach() - data.sum(0) / DATA_STDS**2 / precision) * (precision / temperature).sqrt()


def assert_standard_normal(samples):
    assert samples.mean(0).abs().max() < 0.15
    assert samples.var(0).tolist() == pytest.approx([1, 1], abs=0.15)


@pytest.mark.parametrize("temperature", [1.0, 0.4])
@pytest.mark.parametrize(
    ("sampler_type", "options"),
    [
        (SGLD, {"lr": 0.02}),
        (PSGLD, {"lr": 0.003, "burn_in": 450, "decay": 0.95}),
        (SGHMC, {"lr": 0.004, "friction": 0.2}),
        (SGFS, {"lr": 0.2, "burn_in": 400, "batch": EXAMPLE_COUNT}),
    ],
)
def test_sampler_recovers_gaussian_posterior(sampler_type, options, temperature):
    prior_std = 0.15  # shifts the posterior mean by several standard deviations
    assert_standard_normal(sample_gaussian_posterior(sampler_type, EXAMPLE_COUNT, prior_std, temperature, **options))


def test_minibatch_noise_suffices_for_sgfs_and_inflates_sgld_variance():
    assert_standard_normal(sample_gaussian_posterior(SGFS, 3, 100.0, lr=1e9, batch=3, burn_in=600))
    assert sample_gaussian_posterior(SGLD, 3, 100.0, lr=0.05).var(0)[0] > 1.8


def test_unfrozen_preconditioner_inflates_posterior_variance():
    def measure_variance(burn_in):
        theta = nn.Parameter(torch.randn(4000))
        optimizer = PSGLD([theta], lr=0.02, examples=1, prior_std=1.0, burn_in=burn_in, decay=0.9)
        for _ in range(600):
            theta.grad = torch.zeros_like(theta)
            optimizer.step()
        return float(theta.detach().var())

    torch.manual_seed(0)
    assert measure_variance(100) == pytest.approx(1, abs=0.15)
    assert measure_variance(None) > 1.4


def test_sgld_finds_both_modes_of_welling_teh_mixture():
    """The likelihood is 0.5 Normal(theta1, 2) + 0.5 Normal(theta1 + theta2, 2)."""
    torch.manual_seed(2)
    data = math.sqrt(2) * torch.randn(100) + torch.randint(2, (100,))

    theta1, theta2 = nn.Parameter(torch.zeros(400)), nn.Parameter(torch.ones(400))  # all chains start in one mode
    groups = [{"params": [theta1], "prior_std": math.sqrt(10)}, {"params": [theta2], "prior_std": 1.0}]
    optimizer, step_count = SGLD(groups, lr=0.0, examples=100), 25_000
    config = compose("train", [f"trainer.max_steps={step_count}", "trainer.max_epochs=-1"])
    schedule = LearningRateSchedule(BatchSchedule(100, config), 0, 0.01, gamma=0.55)
    for step in range(step_count):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * 100 / 2 * schedule(step)
        residual1 = data[torch.randint(100, (4, 400))] - theta1.detach()
        residual2 = residual1 - theta2.detach()
        responsibility2 = ((residual1**2 - residual2**2) / 4).sigmoid()
        theta1.grad = -residual1.lerp(residual2, responsibility2).mean(0) / 2
        theta2.grad = -(responsibility2 * residual2).mean(0) / 2
        optimizer.step()

    grid1, grid2 = torch.cartesian_prod(torch.linspace(-3, 4, 140), torch.linspace(-4, 4, 160)).unbind(1)
    residuals = data - grid1[:, None]
    log_likelihood = torch.logaddexp(-(residuals**2) / 4, -((residuals - grid2[:, None]) ** 2) / 4).sum(1)
    posterior = (log_likelihood - grid1**2 / 20 - grid2**2 / 2).softmax(0)
    for sign in (1, -1):
        is_in_mode, mode_mass = sign * theta2.detach() > 0.5, posterior * (sign * grid2 > 0.5)
        assert is_in_mode.sum() > 40
        for samples, grid in ((theta1, grid1), (theta2, grid2)):
            expected_mean = float(mode_mass @ grid / mode_mass.sum())
            assert float(samples.detach()[is_in_mode].mean()) == pytest.approx(expected_mean, abs=0.2)


@pytest.mark.parametrize(
    ("sampler_type", "options"),
    [(SGLD, {}), (SGHMC, {}), (PSGLD, {"burn_in": 3, "decay": 0.5}), (SGFS, {"burn_in": 3, "decay": 0.5, "batch": 2})],
)
def test_chain_depends_only_on_seed_and_state_dict(sampler_type, options):
    def run_chain(seed, restart_step=None):
        parameters = [nn.Parameter(torch.ones(5)) for _ in range(3)]
        optimizer = None
        for step in range(6):
            if step in (0, restart_step):
                saved_state = optimizer and copy.deepcopy(optimizer.state_dict())
                groups = [{"params": parameters[:1]}, {"params": parameters[1:]}]
                optimizer = sampler_type(groups, lr=0.1, examples=10, seed=seed, **options)
                if saved_state:
                    optimizer.load_state_dict(saved_state)
            for parameter in parameters:
                parameter.grad = parameter.detach().sin()
            optimizer.step()
        return torch.cat(parameters).detach()

    assert len(run_chain(0).unique()) == 15
    assert not torch.equal(run_chain(0), run_chain(1))
    assert all(torch.equal(run_chain(0), run_chain(0, restart_step)) for restart_step in (2, 4))
