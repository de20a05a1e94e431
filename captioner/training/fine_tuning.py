"""Fine-tunes the backbone's last stages from pixels. The boxes are still read from the feature store."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from captioner.data.image_split import Split
from captioner.errors import UserError
from captioner.model.model import FineTunedWeights, Model
from captioner.runtime.devices import get_fast_dtype, inference_context
from captioner.structures import Regions
from captioner.vision.augmentation import Augmentation
from captioner.vision.backbones.base import Backbone
from captioner.vision.extractor import stack_region_features
from captioner.vision.images import open_image
from captioner.vision.store import FeatureStore

_VALIDATION_BATCH_SIZE = 10


class BackboneFineTuner:
    """Runs `backbone` with the trainable weights that a `Model` owns, which are bound to it before each forward pass.

    The network stays in eval mode, so batch norms keep their statistics and an image does not depend on its batch.
    `augmentation` transforms the training images, if it is not None.
    """

    def __init__(self, backbone: Backbone, device: torch.device, augmentation: Augmentation | None = None) -> None:
        if backbone.crop:
            raise UserError("A backbone cannot be fine-tuned on crops. Set finetune.stages=0 or regions.crop=false.")
        backbone.load(device, torch.float32)
        self.backbone, self.augmentation = backbone, augmentation

    def select_last_stages(self, count: int) -> FineTunedWeights:
        """Return the parameters of the backbone's last `count` stages, as the module to assign to `Model.backbone`."""
        stages, network = self.backbone.get_stages(), self.backbone.network
        if count > len(stages):
            raise UserError(f"This backbone has {len(stages)} stages. Lower finetune.stages; got {count}.")
        return FineTunedWeights({name: network.get_parameter(name) for stage in stages[-count:] for name in stage})

    def load_pixels(self, split: Split, image_indices: Sequence[int]) -> Tensor:
        """Return the pixels [B, H, W, 3] of the images of `split` at `image_indices`."""
        return torch.stack([self.backbone.load_pixels(split.examples[index].path) for index in image_indices])

    def load_training_pixels(
        self, split: Split, image_indices: Sequence[int], regions: Regions, batch_index: int
    ) -> tuple[Tensor, Regions]:
        """Return the augmented pixels [B, H, W, 3] of `load_pixels`, and their `regions` with the boxes moved to match.

        `batch_index` counts the run's global batches. No box is cropped away, so the mask of `regions` stays valid.
        """
        if self.augmentation is None:
            return self.load_pixels(split, image_indices), regions
        pixels, boxes = [], regions.boxes.clone()
        for image_index, image_boxes, mask in zip(image_indices, boxes, regions.mask, strict=True):
            transform = self.augmentation.sample_transform(batch_index, image_index).include_boxes(image_boxes[mask])
            image_boxes[mask] = transform.apply_to_boxes(image_boxes[mask])
            with open_image(split.examples[image_index].path) as image:
                pixels.append(self.backbone.prepare(transform.apply_to_image(image, self.backbone.size)))
        return torch.stack(pixels), regions._replace(boxes=boxes)

    def compute_regions(self, model: Model, pixels: Tensor, stored_regions: Regions) -> Regions:
        """Return `stored_regions` with their features recomputed from `pixels` by the weights of `model.backbone`."""
        assert model.backbone is not None
        for name, parameter in model.backbone.get_named_weights().items():
            module_path, _, attribute = name.rpartition(".")
            setattr(self.backbone.network.get_submodule(module_path), attribute, parameter)
        image_features, box_features = self.backbone(pixels, stored_regions.boxes[:, 1:])
        features = stack_region_features(image_features, box_features, stored_regions.mask)
        return stored_regions._replace(features=features)


class FineTunedFeatures:
    """A `FeatureSource` that replaces `store` in validation. Call `clear_cache` whenever the weights have changed."""

    def __init__(
        self, fine_tuner: BackboneFineTuner, model: Model, split: Split, store: FeatureStore, device: torch.device
    ) -> None:
        self.fine_tuner, self.model, self.split, self.store, self.device = fine_tuner, model, split, store, device
        self._index_by_digest = {digest: index for index, digest in enumerate(split.digests)}
        self._cache: dict[str, np.ndarray] = {}

    def clear_cache(self) -> None:
        """Discard the features that were computed with earlier weights."""
        self._cache.clear()

    def read_regions(self, digests: Sequence[str]) -> Regions:
        """Return the regions of the images with `digests`, computing the features that are not cached."""
        uncached = [digest for digest in digests if digest not in self._cache]
        for start in range(0, len(uncached), _VALIDATION_BATCH_SIZE):
            batch = uncached[start : start + _VALIDATION_BATCH_SIZE]
            image_indices = [self._index_by_digest[digest] for digest in batch]
            pixels = self.fine_tuner.load_pixels(self.split, image_indices).to(self.device)
            with inference_context(self.device, get_fast_dtype(self.device)):
                stored_regions = self.store.read_regions(batch).to(self.device)
                features = self.fine_tuner.compute_regions(self.model, pixels, stored_regions).features
            self._cache.update(zip(batch, features.half().cpu().numpy(), strict=True))
        features = torch.from_numpy(np.stack([self._cache[digest] for digest in digests]))
        return self.store.read_regions(digests)._replace(features=features)
