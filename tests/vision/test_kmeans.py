"""The k-means backbone, and the small CNN that reads it."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from captioner import Captioner
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.projections.convnet import ConvNetProjection
from captioner.structures import FeatureWidths, Regions
from captioner.vision.backbones.kmeans import KMeansBackbone, compute_whitening_matrix, fit_spherical_kmeans
from captioner.vision.extractor import Extractor, describe_extractor
from tests.runs import TINY, assert_same_run, load_checkpoint_dict, run_evaluation, run_failing_command, run_training
from tests.training.interruption import TRAINING_STEP, train_with_interruptions
from tests.vision.sources import CPU

SMALL_OVERRIDES = ["backbone=kmeans", "backbone.filters=16", "backbone.size=32"]


@pytest.fixture(scope="module")
def image_paths():
    return [example.path for example in read_corpus(compose("train", TINY).data).split("train")]


def test_whitened_points_have_unit_covariance_and_are_not_rotated():
    torch.manual_seed(0)
    points = torch.randn(500, 6).double() @ torch.randn(6, 6).double() + 3
    whitening = compute_whitening_matrix(points, epsilon=0)
    torch.testing.assert_close((points @ whitening).T.cov(), torch.eye(6).double())
    torch.testing.assert_close(whitening, whitening.T)


def test_spherical_kmeans_finds_planted_directions_regardless_of_point_norms():
    torch.manual_seed(0)
    planted = torch.eye(20)[:5]
    points = (planted.repeat(200, 1) + 0.1 * torch.randn(1000, 20)) * torch.rand(1000, 1) * 10
    centroids = fit_spherical_kmeans(points, planted + 0.3 * torch.randn(5, 20), iteration_count=10)
    assert (centroids @ planted.T).amax(0).min() > 0.99
    unused = -functional.normalize(points.mean(0, keepdim=True))
    torch.testing.assert_close(
        fit_spherical_kmeans(points, torch.cat([planted, unused]), iteration_count=3)[5:], unused
    )


def test_features_equal_a_loop_over_patches(image_paths):
    backbone = KMeansBackbone(size=12, patch=4, filters=6, threshold=0.25, grid=3)
    backbone.fit_options(image_paths)
    backbone.load(CPU, torch.float32)
    pixels = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    weight, bias = (tensor.numpy() for tensor in backbone.network.parameters())
    expected = np.zeros((3, 3, 6), np.float32)
    for y, x in np.ndindex(9, 9):
        patch = pixels[y : y + 4, x : x + 4].ravel()
        response = weight @ ((patch - patch.mean()) / np.sqrt(patch.var() + 10)) + bias
        expected[y // 3, x // 3] = np.maximum(expected[y // 3, x // 3], response - 0.25)
    image_features, _ = backbone(torch.from_numpy(pixels)[None], torch.empty(1, 0, 4))
    assert expected.any()
    np.testing.assert_allclose(image_features[0], expected.ravel(), atol=1e-4)


def test_responses_to_the_training_patches_are_centered_and_whitened():
    """Noise has no low-variance directions, so the sampled patches are representative of all patches."""
    noise = np.random.default_rng(0).integers(256, size=(40, 24, 24, 3)) * [1, 0.8, 0.6]
    noise = torch.from_numpy(noise.astype(np.uint8))
    backbone = KMeansBackbone(size=24, patch=3, filters=8, threshold=-20.0, grid=22)
    backbone.fit_options([Image.fromarray(pixels.numpy()) for pixels in noise])
    backbone.load(CPU, torch.float32)
    responses = backbone(noise, torch.empty(40, 0, 4))[0].view(-1, 8) - 20
    assert responses.mean(0).abs().max() < 0.1
    assert (responses.var(0) - 0.9).abs().max() < 0.15


def test_filters_depend_on_the_images_and_are_stored_in_the_description(image_paths):
    description = describe_extractor(compose("train", [*SMALL_OVERRIDES, "regions=whole"]))
    first, repeated, other = (
        Extractor(description, CPU, training_images=paths) for paths in (image_paths, image_paths, image_paths[1:])
    )
    assert first.key == repeated.key != other.key
    rebuilt = Extractor(first.description, CPU, training_images=image_paths[1:])
    assert rebuilt.key == first.key
    assert torch.equal(*(next(extractor.extract_batches(image_paths[:2])).features for extractor in (first, rebuilt)))
    assert first.widths == (9 * 9 * 16, 0)


def test_bad_input_is_rejected(image_paths, tmp_path):
    description = describe_extractor(compose("train", [*SMALL_OVERRIDES, "regions=whole"]))
    missing_paths = [tmp_path / "a.jpg", tmp_path / "b.jpg"]
    with pytest.raises(UserError, match="from training images"):
        Extractor(description, CPU)
    with pytest.raises(UserError, match="Cannot read 2 of the images"):
        Extractor(description, CPU, training_images=[*image_paths[:2], *missing_paths])
    with pytest.raises(UserError, match=r"do not match backbone\.filters=16"):
        KMeansBackbone(32, 6, 16, 0.25, 9, learnt="AAAA").load(CPU, torch.float32)
    with pytest.raises(UserError, match="at least patch"):
        KMeansBackbone(13, 6, 16, 0.25, 9)
    assert "Use backbone=kmeans" in run_failing_command(
        "train", *TINY, "projection=convnet", f"run_dir={tmp_path / 'run'}"
    )


def test_the_cnn_has_the_papers_layers():
    torch.manual_seed(0)
    feature_maps = (torch.rand(20, 9, 9, 4) * torch.arange(1, 5)).half()
    regions = Regions(feature_maps.view(20, 1, -1), torch.zeros(20, 1, 4), torch.ones(20, 1, dtype=torch.bool))
    projection = ConvNetProjection(FeatureWidths(324, 0), 7, 0.0, True, False, grid=9, filters=6)
    projection.fit(regions)
    variance, mean = torch.var_mean(feature_maps.float(), dim=(0, 1, 2), correction=0)
    standardized = (feature_maps - mean) / (variance + 0.01 * variance.mean()).sqrt()
    activations = projection.image_layer.convolution[0](standardized.permute(0, 3, 1, 2)).relu()
    neighbor_mask = ((torch.arange(6)[:, None] - torch.arange(6)).abs() <= 2).float()
    normalized = activations / (1 + torch.einsum("cd,bdyx->bcyx", neighbor_mask, activations**2) / 5).sqrt()
    pooled = normalized.unfold(2, 3, 2).unfold(3, 3, 2).amax((4, 5))
    torch.testing.assert_close(projection.whole(regions), projection.image_layer.linear(pooled.flatten(1)).relu())


def test_a_run_trains_the_cnn_resumes_exactly_and_captions_files_as_from_the_store(tmp_path):
    overrides = [*SMALL_OVERRIDES, "projection=convnet", "generator=mlbl_f", "optimizer.lr=0.02"]
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=5) == 1
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *overrides))
    checkpoint, captioner = load_checkpoint_dict(tmp_path / "run/last.ckpt"), Captioner.load(tmp_path / "run", "cpu")
    moments = [state["exp_avg"] for state in checkpoint["training"]["optimizers"][0]["state"].values()]
    assert [bool(moment.any()) for moment in moments if moment.shape == (64, 16, 3, 3)] == [True]
    stored = [row["caption"] for row in run_evaluation(tmp_path / "run", tmp_path / "out")[1]]
    examples = read_corpus(checkpoint["config"]["data"]).split("test")
    assert captioner.caption(example.path for example in examples) == stored
