"""The base class of backbones: one forward pass per image, then RoIAlign (He et al., 2017) for its boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from captioner.errors import UserError
from captioner.nn.pretrained import download_snapshot
from captioner.vision.images import ImageSource, open_image
from captioner.vision.transforms import crop_image, normalize_pixels, resize_image


class Backbone:
    """Computes a feature vector for an image and for each of its boxes.

    A subclass implements `load`, which sets the attributes below, and `encode`. `name` is the hub repository or local
    directory of the weights, and `revision` is their commit.
    """

    network: Any
    size: tuple[int, int]  # the input's width and height
    resample: Image.Resampling
    mean: Sequence[float]  # per channel, on the scale 0 to 1
    std: Sequence[float]
    crop = False  # set by the extractor if it encodes a crop of each box, instead of calling `pool_boxes`

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision

    def get_repository(self) -> str:
        """Return the hub repository of the weights."""
        return self.name

    def pin_options(self) -> dict[str, Any]:
        """Return the constructor options that resolve what the config leaves open: the commit of the weights."""
        self.revision = self.revision or self.download_files().name
        return {"revision": self.revision}

    def get_key_options(self) -> dict[str, Any]:
        """Return extra entries for the store key, which invalidate the stored features of this backbone alone."""
        return {}

    def fit_options(self, training_images: Sequence[Path]) -> dict[str, Any]:
        """Return constructor options, as plain values, fitted to `training_images` unless the constructor got them."""
        return {}

    def download_files(self, *files: str) -> Path:
        """Return the local directory of the repository's snapshot, which holds its config and `files`."""
        return download_snapshot(self.get_repository(), self.revision, files)

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """Load the network onto `device` in `dtype`. It is called once, and only if there is an image to encode."""
        raise NotImplementedError

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled output [B, D] and the last feature map [B, C, H', W'] for normalized [B, 3, H, W] input."""
        raise NotImplementedError

    def get_stages(self) -> list[list[str]]:
        """Return the network's parameter names by stage, from input to output. The last stage includes the pooling."""
        raise UserError("This backbone cannot be fine-tuned. Set finetune.stages=0.")

    def pool_boxes(self, feature_maps: Tensor, boxes: Tensor) -> Tensor:
        """Return [B * (R - 1), C]: the mean of `feature_maps` [B, C, H, W] in each of `boxes` [B, R - 1, 4]."""
        return apply_roi_align(feature_maps, boxes, output_size=1).flatten(1)

    def prepare(self, image: Image.Image) -> Tensor:
        """Return the [H, W, 3] uint8 network input for the RGB `image`. It runs in a loader thread."""
        return resize_image(image, self.size, self.resample)

    def load_pixels(self, source: ImageSource) -> Tensor:
        """Return the [H, W, 3] uint8 network input for `source`, decoded within the memory budget."""
        with open_image(source) as image:
            return self.prepare(image)

    def load_crops(self, source: ImageSource, boxes: Sequence[Sequence[float]]) -> list[Tensor]:
        """Return the [H, W, 3] uint8 network input for each of the fractional `boxes` of `source`."""
        with open_image(source) as image:
            return [self.prepare_crop(image, box) for box in boxes]

    def prepare_crop(self, image: Image.Image, box: Sequence[float]) -> Tensor:
        """Return the [H, W, 3] uint8 network input for the fractional `box` of `image`."""
        return self.prepare(crop_image(image, (edge * side for edge, side in zip(box, image.size * 2, strict=True))))

    def __call__(self, pixels: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image features [B, D] and the box features [B, R - 1, D'].

        `pixels` is [B, H, W, 3] uint8, and `boxes` is [B, R - 1, 4]: x0, y0, x1, y1 as fractions of the image.
        """
        pooled, feature_maps = self.encode(normalize_pixels(pixels, self.mean, self.std))
        if boxes.shape[1] == 0:
            return pooled, pooled.new_empty(len(pooled), 0, 0)
        return pooled, self.pool_boxes(feature_maps, boxes).unflatten(0, boxes.shape[:2])


def apply_roi_align(feature_maps: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Return the fp32 [B * (R - 1), C, output_size, output_size] RoIAlign of `feature_maps` [B, C, H, W].

    `boxes` [B, R - 1, 4] are fractions of the image.
    """
    from torchvision.ops import roi_align

    height, width = feature_maps.shape[-2:]
    rois = boxes * boxes.new_tensor([width, height, width, height])
    rois[..., 2:] = rois[..., 2:].maximum(rois[..., :2] + 1e-3)  # a box with no area would get no sampling point
    with torch.autocast(feature_maps.device.type, enabled=False):
        return roi_align(feature_maps.float().contiguous(), list(rois), output_size, aligned=True)
