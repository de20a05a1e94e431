"""Random transforms of training images, which are functions of the run's seed, the batch and the image.

torchvision's transform classes draw from the global generator, which the loader's threads and dropout share. So the
parameters are sampled here, and applied by its functional v2 transforms.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

if TYPE_CHECKING:
    from captioner.config.schema import TrainConfig

_SEED_STREAM = 0x617567  # distinguishes these seeds from those of the batch order and of dropout


@dataclass(frozen=True)
class ImageTransform:
    """A `crop` (x0, y0, x1, y1 as fractions), factors of `brightness` and `contrast`, and a horizontal `flip`."""

    crop: tuple[float, float, float, float]
    brightness: float
    contrast: float
    flip: bool

    def apply_to_image(self, image: Image.Image, size: tuple[int, int] | None = None) -> Image.Image:
        """Return the transformed RGB `image` at `size` (width, height), which defaults to its own."""
        from torchvision.transforms.v2 import functional

        # Unlike torchvision's crop, Pillow's box is not rounded to pixels, so boxes map exactly at any resolution.
        x0, y0, x1, y1 = (edge * side for edge, side in zip(self.crop, image.size * 2, strict=True))
        image = image.resize(size or image.size, Image.Resampling.BICUBIC, (x0, y0, x1, y1))
        image = functional.adjust_contrast(functional.adjust_brightness(image, self.brightness), self.contrast)
        return functional.horizontal_flip(image) if self.flip else image

    def apply_to_boxes(self, boxes: Tensor) -> Tensor:
        """Return the fractional `boxes` [R, 4] in the frame of the transformed image, clipped to it."""
        start, end = boxes.new_tensor(self.crop).view(2, 2).repeat(1, 2)
        boxes = ((boxes - start) / (end - start)).clamp(0, 1)
        x0, y0, x1, y1 = boxes.unbind(-1)
        return torch.stack([1 - x1, y0, 1 - x0, y1], dim=-1) if self.flip else boxes

    def include_boxes(self, boxes: Tensor) -> Self:
        """Return this transform with a crop that contains the centre of each of the fractional `boxes` [R, 4]."""
        points = torch.cat([(boxes[:, :2] + boxes[:, 2:]).clamp(0, 2) / 2, torch.tensor(self.crop).view(2, 2)])
        x0, y0, x1, y1 = (*points.amin(0).tolist(), *points.amax(0).tolist())
        return replace(self, crop=(x0, y0, x1, y1))


@dataclass(frozen=True)
class Augmentation:
    """Samples the transforms of a run with `seed`.

    A crop has the image's aspect ratio, and from `min_crop_area` to all of its area. Brightness and contrast change by
    at most the fraction `color_jitter`. Hue and saturation do not change, because captions name colours.
    """

    seed: int
    min_crop_area: float
    color_jitter: float
    flip_probability: float

    @classmethod
    def from_config(cls, config: "TrainConfig") -> Self | None:
        """Return the augmentation of the run with `config`, or None if it is disabled."""
        return None if config.augmentation is None else cls(config.seed, **config.augmentation.to_dict())

    def sample_transform(self, batch_index: int, image_index: int) -> ImageTransform:
        """Return the transform of the training image `image_index` in the run's global batch `batch_index`."""
        # RandomState's stream is the same in every version of NumPy.
        generator = np.random.RandomState([self.seed, batch_index, image_index, _SEED_STREAM])
        side = math.sqrt(generator.uniform(self.min_crop_area, 1))
        x0, y0 = generator.uniform(0, 1 - side, 2).tolist()
        brightness, contrast = generator.uniform(1 - self.color_jitter, 1 + self.color_jitter, 2).tolist()
        crop = (x0, y0, min(x0 + side, 1), min(y0 + side, 1))
        return ImageTransform(crop, brightness, contrast, generator.uniform() < self.flip_probability)
