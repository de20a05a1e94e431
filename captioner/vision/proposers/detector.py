"""Boxes from DETR (Carion et al., 2020)."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import override

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from captioner.errors import UserError
from captioner.nn.pretrained import download_snapshot, freeze_network, load_transformer
from captioner.registry import register
from captioner.vision.images import ImageSource
from captioner.vision.proposers.base import Proposer
from captioner.vision.transforms import normalize_pixels, resize_image

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STRIDE = 32
_QUERY_COUNT = 100
_MAX_LONG_SIDE = 1333  # as in DETR's training
_CPU_BATCH_PIXELS, _ACCELERATOR_BATCH_PIXELS = 1_000_000, 10_000_000


@register("regions", "detector")
class Detector(Proposer):
    """Proposes the `count` most confident boxes of the DETR model `name`, in descending order of confidence.

    An image keeps its aspect ratio, and its shorter side is clamped between `min_side` and `max_side`. Only images with
    the same input size share a batch, because padding would change their boxes.
    """

    def __init__(self, name: str, count: int, min_side: int, max_side: int, revision: str | None = None) -> None:
        if not 1 <= count <= _QUERY_COUNT:
            raise UserError(f"regions.count must be from 1 to {_QUERY_COUNT}, DETR's number of queries; got {count}.")
        if not _STRIDE <= min_side <= max_side:
            raise UserError(f"regions.min_side must be from {_STRIDE} to regions.max_side={max_side}; got {min_side}.")
        self.name, self.revision, self.count = name, revision, count
        self.min_side, self.max_side = min_side, max_side

    @override
    def pin_options(self) -> dict[str, str]:
        self.revision = self.revision or download_snapshot(self.name, None).name
        return {"revision": self.revision}

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        directory = download_snapshot(self.name, self.revision, ("model.safetensors",))
        network = load_transformer("DetrForObjectDetection", directory)
        _fuse_batch_norms(network.model.backbone)
        # bf16 resolves a coordinate only to 1 part in 256, so the two small heads stay in fp32.
        self.class_head, self.box_head = (
            freeze_network(head, device, torch.float32)
            for head in (network.class_labels_classifier, network.bbox_predictor)
        )
        self.network, self.device = freeze_network(network.model, device, dtype), device

    def compute_input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the network's input width and height, multiples of its stride, for a `width` x `height` image."""
        short_side, long_side = sorted((width, height))
        scale = min(min(max(short_side, self.min_side), self.max_side) / short_side, _MAX_LONG_SIDE / long_side)
        input_width, input_height = (max(1, round(side * scale / _STRIDE)) * _STRIDE for side in (width, height))
        return input_width, input_height

    @override
    def prepare(self, image: Image.Image, source: ImageSource) -> Tensor:
        return resize_image(image, self.compute_input_size(*image.size), Image.Resampling.BILINEAR)

    @override
    def propose(self, prepared: Sequence[Tensor]) -> Tensor:
        indices_by_shape = defaultdict(list)
        for index, pixels in enumerate(prepared):
            indices_by_shape[pixels.shape].append(index)
        boxes = torch.empty(len(prepared), self.count, 4)
        batch_pixels = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS
        for (height, width, _), indices in indices_by_shape.items():
            batch_size = max(1, batch_pixels // (height * width))
            for batch in torch.tensor(indices).split(batch_size):
                boxes[batch] = self._detect_boxes(torch.stack([prepared[index] for index in batch])).cpu()
        return boxes

    def _detect_boxes(self, pixels: Tensor) -> Tensor:
        """Return [B, count, 4] fractional boxes for the [B, H, W, 3] uint8 `pixels`."""
        queries = self.network(normalize_pixels(pixels.to(self.device), _MEAN, _STD)).last_hidden_state.float()
        with torch.autocast(self.device.type, enabled=False):
            confidence = self.class_head(queries).softmax(-1)[..., :-1].amax(-1)  # the last class is "no object"
            top_queries = queries.take_along_dim(confidence.topk(self.count).indices[..., None], dim=1)
            center, size = self.box_head(top_queries).sigmoid().chunk(2, dim=-1)
        return torch.cat([center - size / 2, center + size / 2], dim=-1).clamp(0, 1)


def _fuse_batch_norms(resnet: nn.Module) -> None:
    """Fold each frozen batch norm into the preceding convolution, which saves a pass over the activations."""
    for block in list(resnet.modules()):
        for (_, conv), (name, norm) in pairwise(list(block.named_children())):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                mean, variance, scale, shift = map(norm.get_buffer, ("running_mean", "running_var", "weight", "bias"))
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, mean, variance, 1e-5, scale, shift
                )
                setattr(block, name, nn.Identity())
