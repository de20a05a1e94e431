import pytest
import torch

from captioner.config.composition import compose
from captioner.errors import UserError
from captioner.registry import build_component
from captioner.structures import FeatureWidths, Regions
from tests.runs import assert_same_run, build_tiny_model, run_training
from tests.training.interruption import TRAINING_STEP, train_with_interruptions

COMPONENT_STDS = torch.tensor([3.0, 2.5, 2.0, 0.7, 0.6, 0.5, 0.4, 0.3])


@pytest.fixture(scope="module")
def regions():
    """Images with one box, whose features have different principal directions from the whole image's."""
    torch.manual_seed(0)
    features = [(torch.randn(1000, 8) * COMPONENT_STDS) @ torch.linalg.qr(torch.randn(8, 8)).Q + 1 for _ in range(2)]
    return Regions(torch.stack(features, 1).half(), torch.zeros(1000, 2, 4), torch.ones(1000, 2, dtype=torch.bool))


def pretrain_projection(regions, width, **options):
    spec = compose("train", ["projection=autoencoder"]).projection.replace(steps=400, lr=0.05, **options)
    torch.manual_seed(0)
    projection = build_component(
        "projection", spec, widths=FeatureWidths(8, 8), width=width, dropout=0.5, standardise=True, context=False
    )
    projection.fit(regions)
    return projection.eval()


def test_linear_autoencoder_recovers_principal_subspace(regions):
    """At the optimum, W^T W = U (1 - weight_decay / variance) U^T for the leading principal components U."""
    projection = pretrain_projection(regions, 3, linear=True, weight_decay=0.3)
    layer_inputs = projection.get_layer_inputs(regions)
    assert len(layer_inputs) == 2
    for layer, features in layer_inputs:
        covariance = layer.standardize_features(features).T.cov()
        variances, directions = (tensor[..., -3:] for tensor in torch.linalg.eigh(covariance))
        weight = layer.linear.weight.detach()
        cosines = torch.linalg.svdvals(torch.linalg.qr(weight.T).Q.T @ directions)
        assert cosines.min() > 0.995
        expected = directions * (1 - 0.3 / variances) @ directions.T
        torch.testing.assert_close(weight.T @ weight, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("sparsity", [0.05, 0.3])
def test_sparse_code_has_target_activity_and_reconstructs_features(regions, sparsity):
    projection = pretrain_projection(regions, 16, sparsity=sparsity)
    code = projection.whole(regions).detach()
    features = projection.image_layer.standardize_features(regions.features[:, 0])
    torch.testing.assert_close(code.mean(0), torch.full((16,), sparsity), atol=0.03, rtol=0)
    assert code.std(0).mean() > 0.08  # several times that of an untrained code with the same bias
    centered = (code - code.mean(0)).double()
    assert (centered @ centered.pinverse() @ features.double() - features).square().mean() < 0.15


def test_sparsity_of_one_is_rejected():
    with pytest.raises(UserError, match="between 0 and 1"):
        build_tiny_model("projection=autoencoder", "projection.sparsity=1")


def test_interrupted_run_resumes_exactly(tmp_path):
    overrides = ["projection=autoencoder", "projection.steps=10", "generator=mlbl_b"]
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=5) == 1
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *overrides))
