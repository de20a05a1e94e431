"""A small convolutional projection of k-means feature maps."""

from torch import Tensor, nn

from captioner.errors import UserError
from captioner.projections.linear import ProjectionLayer, RegionProjection
from captioner.registry import register
from captioner.structures import FeatureWidths, Regions


@register("projection", "convnet")
class ConvNetProjection(RegionProjection):
    """The CNN that Kiros, Salakhutdinov and Zemel (2014) train with the language model.

    The whole image's features are a channels-last `grid` x `grid` map. They pass through `filters` 3x3 filters, ReLU,
    response normalization, a 3x3 max-pool with stride 2, and one ReLU layer. Boxes keep their linear projection.
    """

    def __init__(
        self,
        widths: FeatureWidths,
        width: int,
        dropout: float,
        standardise: bool,
        context: bool,
        grid: int,
        filters: int,
    ) -> None:
        if grid < 5 or filters < 1:
            raise UserError(
                f"projection.grid must be 5 or more, and projection.filters 1 or more; got {grid} and {filters}."
            )
        super().__init__(widths._replace(whole=1), width, dropout, standardise, context)
        self.feature_width, self.grid = widths.whole, grid
        self.image_layer = _ConvolutionalLayer(grid, max(1, widths.whole // grid**2), filters, width, dropout)

    def fit(self, sample: Regions) -> None:
        if self.feature_width % self.grid**2:
            raise UserError(
                f"projection=convnet cannot reshape the backbone's {self.feature_width} features to a "
                f"{self.grid}x{self.grid} map. Use backbone=kmeans, with projection.grid equal to backbone.grid."
            )
        super().fit(sample)


class _ConvolutionalLayer(ProjectionLayer):
    """Standardizes each channel over all cells, and applies dropout before the last layer."""

    def __init__(self, grid: int, channel_count: int, filter_count: int, width: int, dropout: float) -> None:
        super().__init__(channel_count, width, dropout)
        self.map_shape = (grid, grid, channel_count)
        self.convolution = nn.Sequential(
            nn.Conv2d(channel_count, filter_count, 3),
            nn.ReLU(),
            nn.LocalResponseNorm(5, alpha=1.0, beta=0.5),
            nn.MaxPool2d(3, stride=2),
            nn.Flatten(),
        )
        self.linear, self.activation = nn.Linear(filter_count * ((grid - 3) // 2) ** 2, width), nn.ReLU()

    def fit_statistics(self, features: Tensor) -> None:
        super().fit_statistics(features.reshape(-1, len(self.mean)))

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = self.standardize_features(features.unflatten(1, self.map_shape)).permute(0, 3, 1, 2)
        return self.activation(self.linear(self.dropout(self.convolution(feature_maps))))
