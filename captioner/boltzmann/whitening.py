"""PCA whitening of backbone features, which gives the values of the Gaussian units."""

import torch
from torch import Tensor, nn


class Whitening(nn.Module):
    """Keeps `components` principal components, and divides each by its standard deviation to the power `strength`.

    One scalar then brings them to a root mean square of `spread`. The Gaussian units' noise has variance 1, and a
    Boltzmann machine learns nothing along a direction in which the data has less variance.
    """

    mean: Tensor
    basis: Tensor

    def __init__(self, feature_width: int, components: int, strength: float, spread: float) -> None:
        super().__init__()
        self.width, self.strength, self.spread = min(feature_width, components), strength, spread
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("basis", torch.eye(feature_width, self.width))

    def fit_basis(self, features: Tensor) -> None:
        """Set `mean` and `basis` from the rows of `features`."""
        # In float64 and with canonical eigenvector signs, so that the thread count does not affect the result.
        features = features[:, : len(self.mean)].double()
        self.mean.copy_(features.mean(0))
        centered = features - features.mean(0)
        variances, axes = (tensor.flip(-1)[..., : self.width] for tensor in torch.linalg.eigh(centered.T @ centered))
        if variances[0] > 0:
            axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
            # A small sample has no variance along the last axes. They are then arbitrary, and are zeroed.
            basis = axes * (variances > 1e-9 * variances[0]) / (variances + 1e-4 * variances[0]) ** (self.strength / 2)
            self.basis.copy_(basis * self.spread / (centered @ basis).square().mean().sqrt())

    def forward(self, features: Tensor) -> Tensor:
        """Return the whitened `features` [B, width] in float32."""
        return ((features[:, : len(self.mean)] - self.mean) @ self.basis).float()
