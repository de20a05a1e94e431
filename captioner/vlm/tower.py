"""The vision tower, which maps pixel values to the embeddings of an image's placeholder tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from captioner.errors import UserError
from captioner.runtime.devices import inference_context
from captioner.vlm.inputs import ImageInput, concatenate_padded
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.weights import is_tower_name, load_model, remove_parameters

# Increment this with any code change that alters an `ImageInput`, so that stored ones are not mixed with new ones.
REVISION = 1


class VisionTower:
    """The frozen tower of the model of `processor`, on `device`, which multiplies matrices in `dtype`."""

    def __init__(self, processor: VlmProcessor, device: torch.device, dtype: torch.dtype) -> None:
        self.processor, self.device, self.dtype = processor, device, dtype
        self.model = load_model(processor.source, dtype)
        remove_parameters(self.model, lambda name: not is_tower_name(name))
        self.model.to(device)

    def encode_images(self, images: Sequence[ImageInput]) -> list[ImageInput]:
        """Return `images`, which hold pixel values, with the tower's output instead: in half precision, on the CPU."""
        # One image's activations fit a CPU's cache, and a batch's do not.
        batches = [[image] for image in images] if self.device.type == "cpu" else [images]
        with inference_context(self.device, self.dtype):
            outputs = [compute_image_features(self.model, self.processor, batch, self.device) for batch in batches]
        features = torch.cat(outputs).half().cpu()
        if not features.isfinite().all():
            raise UserError(
                f"The image features of vlm.name={self.processor.source.name} are not finite in half precision, so "
                "they cannot be stored. Choose another model."
            )
        rows = features.split([self.processor.count_image_tokens(image) for image in images])
        return [image.replace_pixels(image_rows.clone()) for image, image_rows in zip(images, rows, strict=True)]


def compute_image_features(
    model: Any, processor: VlmProcessor, images: Sequence[ImageInput], device: torch.device
) -> Tensor:
    """Return the embeddings [R, D] of all placeholder tokens of `images`, in order, from the tower of `model`."""
    arguments = concatenate_padded([processor.get_pixel_arguments(image) for image in images], device)
    features = model.base_model.get_image_features(**arguments, return_dict=True).pooler_output
    return torch.cat([rows.flatten(0, -2) for rows in ([features] if isinstance(features, Tensor) else features)])
