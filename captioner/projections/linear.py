"""The linear projection, which is the base class of all projections."""

import torch
from torch import Tensor, nn

from captioner.nn.dropout import Dropout
from captioner.registry import register
from captioner.structures import FeatureWidths, Regions


class ProjectionLayer(nn.Module):
    """Standardizes `feature_width` features, applies `dropout`, and projects them to `width`.

    Columns of the input beyond `feature_width` are padding, and are ignored.
    """

    mean: Tensor
    scale: Tensor  # the reciprocal of the standard deviation

    def __init__(self, feature_width: int, width: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("scale", torch.ones(feature_width))
        self.dropout = Dropout(dropout)
        self.linear = nn.Linear(feature_width, width)
        self.activation: nn.Module = nn.Identity()

    def fit_statistics(self, features: Tensor) -> None:
        """Set `mean` and `scale` from the rows of `features`."""
        # In float64, so that the summation order, which depends on the thread count, does not affect the result.
        block_statistics = [
            torch.var_mean(block.double(), dim=0, correction=0) for block in features[:, : len(self.mean)].split(256, 1)
        ]
        variance, mean = map(torch.cat, zip(*block_statistics, strict=True))
        self.mean.copy_(mean)
        # The variance floor bounds the scale of a feature that is almost always 0 in the sample.
        self.scale.copy_((variance + 0.01 * variance.mean()).rsqrt() if variance.any() else variance + 1)

    def standardize_features(self, features: Tensor) -> Tensor:
        """Return (`features` - mean) * scale."""
        return (features[..., : len(self.mean)] - self.mean).mul_(self.scale)

    def forward(self, features: Tensor) -> Tensor:
        """Return the projection [..., D] of `features`."""
        return self.activation(self.linear(self.dropout(self.standardize_features(features))))


@register("projection", "linear")
class RegionProjection(nn.Module):
    """The region embedding v_i = W CNN(box_i) + b of Karpathy and Fei-Fei (2015).

    Departures: the whole image has its own W and b, since a backbone's pooled output may lie in a different space from
    its box features. With `standardise`, each feature is first scaled to mean 0 and variance 1 over training images.
    With `context`, the whole image's vector is added to each box's, so a word aligned with a box still sees the scene.
    """

    fit_images = 1000  # the maximum number of images to pass to `fit`

    def __init__(self, widths: FeatureWidths, width: int, dropout: float, standardise: bool, context: bool) -> None:
        super().__init__()
        self.width, self.standardise, self.context = width, standardise, context
        self.image_layer = ProjectionLayer(widths.whole, width, dropout)
        self.box_layer = ProjectionLayer(widths.box, width, dropout) if widths.box else None

    def fit(self, sample: Regions) -> None:
        """Initialize the feature statistics from a `sample` of training images. A new run calls this once."""
        if self.standardise:
            for layer, features in self.get_layer_inputs(sample):
                layer.fit_statistics(features)

    def get_layer_inputs(self, sample: Regions) -> list[tuple[ProjectionLayer, Tensor]]:
        """Return each layer with the feature rows of `sample` that it projects, without padded boxes."""
        features, _, mask = sample
        box_inputs = [] if self.box_layer is None else [(self.box_layer, features[:, 1:][mask[:, 1:]])]
        return [(self.image_layer, features[:, 0]), *box_inputs]

    def whole(self, regions: Regions) -> Tensor:
        """Return the vectors [B, D] of the whole images, which are region 0 of `regions`."""
        return self.image_layer(regions.features[:, 0])

    def project_boxes(self, layer: ProjectionLayer, features: Tensor) -> Tensor:
        """Return the vectors [B, R - 1, D] of the boxes' `features`, without context. `layer` is `box_layer`."""
        return layer(features)

    def forward(self, regions: Regions) -> Tensor:
        """Return the vectors [B, R, D] of all `regions`."""
        image_vectors = self.whole(regions)[:, None]
        if self.box_layer is None:
            return image_vectors
        box_vectors = self.project_boxes(self.box_layer, regions.features[:, 1:])
        return torch.cat([image_vectors, box_vectors + image_vectors if self.context else box_vectors], dim=1)


class BoxProjection(RegionProjection):
    """The describer's projection. Each of its inputs is a single box with `box_width` features, as region 0."""

    def __init__(self, box_width: int, width: int, dropout: float, standardise: bool) -> None:
        super().__init__(FeatureWidths(box_width, 0), width, dropout, standardise, context=False)

    def fit(self, sample: Regions) -> None:
        """Initialize the feature statistics from the boxes of a `sample` of training images."""
        super().fit(sample.isolate_boxes())
