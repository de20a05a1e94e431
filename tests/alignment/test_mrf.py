import itertools

import pytest
import torch

from captioner.alignment.mrf import ChainMRF
from captioner.errors import UserError
from captioner.packing import Packing


def make_problem(seed, lengths=(2, 4, 1, 3)):
    """Return random affinities [N, T, R, B], a region mask [B, R], the packing of `lengths`, and `lengths`."""
    torch.manual_seed(seed)
    word_mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    region_mask = torch.tensor([[True, True, True], [True, False, True], [True, False, False]])
    return torch.randn(*word_mask.shape, 3, 3, dtype=torch.double), region_mask, Packing(word_mask), lengths


def score_by_enumeration(affinity, beta, tau):
    """Return the score of `affinity` [T, R] over all R^T paths, minus that of zero affinities."""

    def reduce_energies(values):
        energies = torch.stack(
            [
                values[range(len(values)), path].sum() + beta * sum(a == b for a, b in itertools.pairwise(path))
                for path in itertools.product(range(values.shape[1]), repeat=len(values))
            ]
        )
        return tau * (energies / tau).logsumexp(0) if tau else energies.max()

    return reduce_energies(affinity) - reduce_energies(torch.zeros_like(affinity))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tau", [0.0, 0.05, 1.0])
@pytest.mark.parametrize("beta", [0.0, 0.4, 3.0])
def test_scores_and_gradients_match_enumeration(beta, tau, seed):
    affinity, mask, packing, lengths = make_problem(seed)
    affinity.requires_grad_()
    expected = torch.stack(
        [
            score_by_enumeration(affinity[caption, :length, :, image][:, mask[image]], beta, tau)
            for caption, length in enumerate(lengths)
            for image in range(len(mask))
        ]
    ).view(len(lengths), len(mask))
    mrf, output_gradient = ChainMRF(beta, tau), torch.randn_like(expected)
    actual = mrf(packing.pack(affinity), mask, packing)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(mrf(packing.pack(affinity.detach()), mask, packing), expected, atol=1e-6, rtol=0)
    gradients = [torch.autograd.grad(scores, affinity, output_gradient)[0] for scores in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("beta", "tau"), [(0.0, 0.5), (0.7, 0.5), (0.7, 0.0)])
def test_gradient_matches_finite_differences(beta, tau):
    affinity, mask, packing, _ = make_problem(0, lengths=(3, 2))
    mrf = ChainMRF(beta, tau)
    assert torch.autograd.gradcheck(lambda packed: mrf(packed, mask, packing), packing.pack(affinity).requires_grad_())


@pytest.mark.parametrize(("beta", "tau"), [(0.0, 1.0), (0.8, 0.7), (0.8, 0.0)])
def test_sampled_path_frequencies_match_enumeration(beta, tau):
    torch.manual_seed(0)
    affinity, sample_count = torch.randn(3, 3), 20_000
    affinity[:, 1] = -torch.inf  # a padded region
    packing = Packing(torch.ones(sample_count, 3, dtype=torch.bool))
    packed_samples = ChainMRF(beta, tau).infer_path(packing.pack(affinity.expand(sample_count, 3, 3)), packing)
    samples = packing.order_by_caption(packed_samples).view(sample_count, 3)
    paths = torch.tensor(list(itertools.product(range(3), repeat=3)))
    energies = affinity[range(3), paths].sum(1) + beta * (paths.diff() == 0).sum(1)
    frequencies = (samples[:, None] == paths).all(2).float().mean(0)
    torch.testing.assert_close(frequencies, (energies / (tau or 1e-6)).softmax(0), atol=0.015, rtol=0)


def test_zero_beta_and_tau_give_sum_of_maxima():
    affinity, mask, packing, lengths = make_problem(1)
    maxima = affinity.masked_fill(~mask.T, -torch.inf).amax(2)
    expected = torch.stack([maxima[caption, :length].sum(0) for caption, length in enumerate(lengths)])
    torch.testing.assert_close(ChainMRF(0, 0)(packing.pack(affinity), mask, packing), expected)


def test_small_tau_in_float32_approaches_hard_score():
    affinity, mask, packing, _ = make_problem(2)
    soft, hard = (ChainMRF(2.0, tau)(packing.pack(affinity).float() * 10, mask, packing) for tau in (1e-3, 0))
    torch.testing.assert_close(soft, hard, atol=0.01, rtol=0)


@pytest.mark.parametrize(("beta", "tau"), [(-0.1, 0), (0, -1), (float("nan"), 0), (0, float("inf"))])
def test_negative_or_non_finite_options_are_rejected(beta, tau):
    with pytest.raises(UserError, match=f"0 or more; got {beta} and {tau}"):
        ChainMRF(beta, tau)
