"""Image features that are learned from the training images, with no pretrained weights."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.nn.pretrained import freeze_network
from captioner.registry import register
from captioner.runtime.prefetch import map_prefetched
from captioner.vision.backbones.base import Backbone
from captioner.vision.images import SKIP_BAD_HINT, BadImageError, build_bad_images_error

_MAX_SAMPLED_IMAGES, _PATCHES_PER_IMAGE, _ITERATION_COUNT = 500, 100, 15
_MAX_PATCH_SIZE, _MAX_ACTIVATIONS = 32, 64_000_000  # activations per image, which bound the memory of a batch
_CONTRAST_EPSILON = 10 / 255**2  # added to a patch's variance, so that the noise of a flat patch is not amplified
_WHITENING_EPSILON = 0.1  # added to each eigenvalue, for the same reason


@register("backbone", "kmeans")
class KMeansBackbone(Backbone):
    """One layer of k-means filters, as in Kiros, Salakhutdinov and Zemel (2014), after Coates and Ng (2012).

    The image is resized to `size` x `size`. Every `patch` x `patch` window is contrast-normalized and whitened to x,
    and its response to each of the `filters` centroids d of spherical k-means is max(0, d . x - `threshold`). The
    responses are max-pooled to a `grid` x `grid` map, and the image's feature vector is that map, flattened by cell.

    `learnt` holds each filter, with the whitening folded in, followed by its bias: little-endian fp16, in base64.
    """

    resample = Image.Resampling.BILINEAR
    mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)

    def __init__(
        self, size: int, patch: int, filters: int, threshold: float, grid: int, learnt: str | None = None
    ) -> None:
        super().__init__("kmeans")
        if min(patch, filters, grid) < 1 or size < patch + grid - 1:
            raise UserError(
                "backbone.patch, filters and grid must be 1 or more, and backbone.size at least patch + grid - 1; "
                f"got patch={patch}, filters={filters}, grid={grid} and size={size}."
            )
        if patch > _MAX_PATCH_SIZE or size**2 * max(filters, 3 * patch**2) > _MAX_ACTIVATIONS:
            raise UserError(
                f"backbone.patch must be at most {_MAX_PATCH_SIZE}, and size^2 * max(filters, 3 * patch^2) at most "
                f"{_MAX_ACTIVATIONS:,}; got size={size}, patch={patch} and filters={filters}."
            )
        self.size, self.patch_size, self.filter_count = (size, size), patch, filters
        self.threshold, self.grid_size, self.encoded_filters = threshold, grid, learnt

    @override
    def pin_options(self) -> dict[str, str]:
        return {}

    @override
    def fit_options(self, training_images: Sequence[Path]) -> dict[str, Any]:
        """Fit the filters in fp64 with a fixed seed, so that the same images give the same filters and store key."""
        if self.encoded_filters is None:
            if not training_images:
                raise UserError("backbone=kmeans learns its filters from training images; the dataset has none.")
            random_state = np.random.RandomState(0)
            patches = self._sample_patches(training_images, random_state)
            mean, whitening = patches.mean(0), compute_whitening_matrix(patches, _WHITENING_EPSILON)
            initial_centroids = torch.from_numpy(random_state.standard_normal((self.filter_count, patches.shape[1])))
            centroids = fit_spherical_kmeans((patches - mean) @ whitening, initial_centroids, _ITERATION_COUNT)
            weights = centroids @ whitening
            parameters = torch.column_stack([weights, -weights @ mean])
            self.encoded_filters = base64.b64encode(parameters.numpy().astype("<f2").tobytes()).decode()
        return {"learnt": self.encoded_filters}

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        layer = nn.Linear(3 * self.patch_size**2, self.filter_count)
        try:
            values = np.frombuffer(base64.b64decode(self.encoded_filters or ""), "<f2")
            parameters = values.reshape(self.filter_count, layer.in_features + 1)
        except ValueError as error:
            raise UserError(
                f"The stored k-means filters do not match backbone.filters={self.filter_count} and "
                f"backbone.patch={self.patch_size}. Use an unedited run."
            ) from error
        layer.load_state_dict({"weight": torch.tensor(parameters[:, :-1]), "bias": torch.tensor(parameters[:, -1])})
        self.network = freeze_network(layer, device, dtype)

    @override
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        responses = self.network(_normalize_contrast(self._extract_patches(pixels))).permute(0, 3, 1, 2)
        # Thresholding is monotonic, so it can follow the max-pooling, which leaves far fewer values.
        feature_maps = (nn.functional.adaptive_max_pool2d(responses, self.grid_size) - self.threshold).relu()
        return feature_maps.permute(0, 2, 3, 1).flatten(1), feature_maps

    def _extract_patches(self, pixels: Tensor) -> Tensor:
        """Return a [B, H', W', patch, patch, 3] view of every patch of `pixels` [B, 3, H, W]."""
        return pixels.unfold(2, self.patch_size, 1).unfold(3, self.patch_size, 1).movedim(1, -1)

    def _sample_patches(self, images: Sequence[Path], random_state: np.random.RandomState) -> Tensor:
        """Return flattened, contrast-normalized patches from random positions in evenly spaced `images`."""
        stride, samples = -(-len(images) // _MAX_SAMPLED_IMAGES), []
        try:
            for pixels in map_prefetched(self.load_pixels, images[::stride], torch.get_num_threads(), 8):
                (patches,) = self._extract_patches(pixels.permute(2, 0, 1)[None])
                rows, columns = torch.from_numpy(random_state.randint(len(patches), size=(2, _PATCHES_PER_IMAGE)))
                samples.append(patches[rows, columns])
        except BadImageError as error:
            raise build_bad_images_error(images, SKIP_BAD_HINT) from error
        return _normalize_contrast(torch.cat(samples).double() / 255)


def _normalize_contrast(patches: Tensor) -> Tensor:
    """Flatten each of `patches` [..., patch, patch, 3], and standardize it by its own mean and variance."""
    vectors = patches.flatten(-3)
    return nn.functional.layer_norm(vectors, vectors.shape[-1:], eps=_CONTRAST_EPSILON)


def compute_whitening_matrix(points: Tensor, epsilon: float) -> Tensor:
    """Return the symmetric [D, D] ZCA matrix (covariance + `epsilon` I)^(-1/2) of `points` [n, D]."""
    eigenvalues, eigenvectors = torch.linalg.eigh(points.T.cov())
    return eigenvectors * (eigenvalues + epsilon).rsqrt() @ eigenvectors.T


def fit_spherical_kmeans(points: Tensor, initial_centroids: Tensor, iteration_count: int) -> Tensor:
    """Return [k, D] unit-length centroids of `points` [n, D], after `iteration_count` updates of `initial_centroids`.

    Each point is assigned to the centroid with the largest dot product. A centroid is updated to the sum of itself and
    of its points weighted by that product, so the centroid of an empty cluster does not move.
    """
    centroids = nn.functional.normalize(initial_centroids)
    for _ in range(iteration_count):
        similarities, assignments = (points @ centroids.T).max(1)
        centroids = nn.functional.normalize(centroids.index_add(0, assignments, points * similarities[:, None]))
    return centroids
