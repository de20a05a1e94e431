"""A projection that preserves the backbone's embedding space, which a small data set could not relearn."""

from torch import Tensor

from captioner.errors import UserError
from captioner.projections.linear import ProjectionLayer, RegionProjection
from captioner.registry import register
from captioner.structures import FeatureWidths, Regions


@register("projection", "residual")
class ResidualProjection(RegionProjection):
    """v = x + W x, with W initialized near 0. A box's skip connection is multiplied by `box_weight`.

    Box features are centered on their mean. The whole image's are centered only with `centre`, since a text tower
    expects them uncentered.
    """

    def __init__(
        self,
        widths: FeatureWidths,
        width: int,
        dropout: float,
        standardise: bool,
        context: bool,
        centre: bool,
        box_weight: float,
    ) -> None:
        super().__init__(widths, width, dropout, standardise, context)
        self.widths, self.centre, self.box_weight = widths, centre, box_weight
        for parameter in self.parameters():
            parameter.data *= 0.01

    def fit(self, sample: Regions) -> None:
        if {self.width} != set(self.widths) - {0}:
            raise UserError(
                f"projection=residual requires features as wide as model.width={self.width}; got "
                f"{self.widths.whole} whole-image features and {self.widths.box} box features."
            )
        super().fit(sample)

    def whole(self, regions: Regions) -> Tensor:
        return _apply_residual_layer(self.image_layer, regions.features[:, 0], 1, self.centre)

    def project_boxes(self, layer: ProjectionLayer, features: Tensor) -> Tensor:
        return _apply_residual_layer(layer, features, self.box_weight, is_centered=True)


def _apply_residual_layer(layer: ProjectionLayer, features: Tensor, skip_weight: float, is_centered: bool) -> Tensor:
    # One scalar brings the features to a mean variance of 1. Per-feature scales would distort cosine similarities.
    return layer(features) + (features - layer.mean * is_centered) * (skip_weight * layer.scale.pow(-2).mean().rsqrt())
