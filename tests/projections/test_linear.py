import torch

from captioner.projections.linear import BoxProjection
from tests.runs import make_random_batch


def test_box_projection_fits_statistics_of_real_boxes_only():
    regions = make_random_batch(image_count=20).regions
    regions.mask[::2, -1] = False
    expected_mean = regions.features[:, 1:][regions.mask[:, 1:]].float().mean(0)
    regions.features[:, 0] = regions.features[~regions.mask] = 100
    projection = BoxProjection(10, 4, dropout=0.0, standardise=True)
    projection.fit(regions)
    torch.testing.assert_close(projection.image_layer.mean, expected_mean)
