"""The vision tower of SigLIP and SigLIP 2 (Tschannen et al., 2025), at a fixed resolution."""

import math
from typing import override

import torch
from PIL import Image
from torch import Tensor

from captioner.nn.pretrained import freeze_network, load_transformer
from captioner.registry import register
from captioner.storage.json_files import read_json
from captioner.vision.backbones.base import Backbone


@register("backbone", "siglip")
class SiglipBackbone(Backbone):
    """The image's features are the attention-pooling head's output, and a box's are the mean of its patch tokens.

    With `embed_boxes`, each box's mean also passes through the head, into the text tower's embedding space.
    """

    def __init__(self, name: str, revision: str | None = None, embed_boxes: bool = False) -> None:
        super().__init__(name, revision)
        self.embed_boxes = embed_boxes

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        directory = self.download_files("model.safetensors", "preprocessor_config.json")
        self.network = freeze_network(load_transformer("SiglipVisionModel", directory), device, dtype)
        self.network.use_head = False  # `_apply_head` calls it with a faster memory layout
        preprocessing = read_json(directory / "preprocessor_config.json")
        self.size = (preprocessing["size"]["width"], preprocessing["size"]["height"])
        self.mean, self.std = preprocessing["image_mean"], preprocessing["image_std"]
        self.resample = Image.Resampling(preprocessing["resample"])

    @override
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.network(pixel_values=pixels).last_hidden_state
        grid_size = math.isqrt(tokens.shape[1])
        return self._apply_head(tokens), tokens.mT.unflatten(2, (grid_size, grid_size))

    @override
    def pool_boxes(self, feature_maps: Tensor, boxes: Tensor) -> Tensor:
        means = super().pool_boxes(feature_maps, boxes)
        # The head's attention over a box's tokens is worse than their mean: it favors tokens with global context.
        return self._apply_head(means[:, None]) if self.embed_boxes else means

    def _apply_head(self, tokens: Tensor) -> Tensor:
        # nn.MultiheadAttention works sequence-first. With any other memory layout, it copies its weights per token.
        return self.network.head(tokens.transpose(0, 1).contiguous().transpose(0, 1))

    @override
    def get_stages(self) -> list[list[str]]:
        stages: list[list[str]] = [[]]
        for name, _ in self.network.named_parameters():
            if f"layers.{len(stages) - 1}." in name:  # the first parameter of the next transformer block
                stages.append([])
            stages[-1].append(name)
        return stages
