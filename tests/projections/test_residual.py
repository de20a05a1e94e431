import pytest
import torch

from captioner.errors import UserError
from captioner.projections.residual import ResidualProjection
from captioner.structures import FeatureWidths
from tests.runs import make_random_batch


def fit_projection(widths, regions):
    projection = ResidualProjection(widths, 10, 0.0, standardise=True, context=True, centre=False, box_weight=0.5)
    projection.fit(regions)
    return projection


def test_initial_vectors_are_parallel_to_backbone_features():
    regions = make_random_batch().regions
    vectors, features = fit_projection(FeatureWidths(10, 10), regions)(regions), regions.features.float()
    assert torch.cosine_similarity(vectors[:, 0], features[:, 0]).min() > 0.999
    centered_boxes = features[:, 1:] - features[:, 1:][regions.mask[:, 1:]].mean(0)
    assert torch.cosine_similarity(vectors[:, 1:] - vectors[:, :1], centered_boxes, dim=-1).min() > 0.99


def test_feature_width_must_equal_model_width():
    with pytest.raises(UserError, match=r"as wide as model\.width=10; got 6"):
        fit_projection(FeatureWidths(6, 10), make_random_batch().regions)
