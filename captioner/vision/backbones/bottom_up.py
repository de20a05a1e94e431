"""Precomputed bottom-up features (Anderson et al., 2018), which replace both the proposer and the network."""

from functools import cached_property
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from captioner.errors import UserError
from captioner.registry import register
from captioner.vision.backbones.base import Backbone
from captioner.vision.backbones.feature_files import FeatureFiles, open_feature_files
from captioner.vision.images import ImageSource, read_image_size
from captioner.vision.pinning import update_digest
from captioner.vision.proposers.base import validate_box_count


@register("backbone", "bottom_up")
class BottomUp(Backbone):
    """Reads each image's first `count` boxes, by default all, and their features from the file or directory `file`.

    The image's own feature vector is the mean over all of its boxes, including those beyond `count`. `width` and
    `digest` are set by `pin_options`.
    """

    def __init__(
        self, file: str, count: int | None = None, width: int | None = None, digest: str | None = None
    ) -> None:
        super().__init__(file)
        if count is not None:
            validate_box_count("backbone.count", count)
        self.path, self.count, self.width, self.digest = Path(file), count, width, digest

    @cached_property
    def region_file(self) -> FeatureFiles:
        return open_feature_files(self.path, "backbone.file")

    @override
    def pin_options(self) -> dict[str, Any]:
        self.digest = update_digest(self.digest, self.region_file.compute_content_digest(), self.path)
        self.count = self.count or self.region_file.get_max_box_count()
        self.width = self.width or self.region_file.read_feature_width()
        return {"digest": self.digest, "count": self.count, "width": self.width}

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """Do nothing, because there is no network."""

    def read_features(self, source: ImageSource) -> tuple[Tensor, Tensor, Tensor]:
        """Return the image features [D], box features [count, D] and NaN-padded boxes [count, 4] of `source`."""
        (name,) = self.region_file.resolve_names([source])
        entry = self.region_file.read_entry(name)
        assert entry.features is not None
        assert self.count is not None
        features = torch.tensor(entry.features)
        if features.shape[1] != self.width:
            raise UserError(
                f"The features of {name} in {self.path} have width {features.shape[1]}, and the run's have width "
                f"{self.width}. Set backbone.file to complete files from one detector."
            )
        box_features = features.new_zeros(self.count, features.shape[1])
        box_features[: len(features)] = features[: self.count]
        boxes = self.region_file.normalize_boxes(name, entry, entry.size or read_image_size(source), self.count)
        return features.double().mean(0).float(), box_features, boxes
