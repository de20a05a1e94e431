"""Backbones from timm."""

import math
import re
from typing import Any, override

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.nn.pretrained import freeze_network
from captioner.registry import register
from captioner.vision.backbones.base import Backbone, apply_roi_align

# Architectures whose stored box vectors were wrong before their feature map's layout was handled.
_REVISED_ARCHITECTURES = re.compile(r"(^|[/_-])pit_|sapiens2")


@register("backbone", "timm")
class TimmBackbone(Backbone):
    """The timm model `name`, convolutional or not.

    With `pretrained=False` it has deterministic random weights, and needs no download.
    """

    def __init__(self, name: str, pretrained: bool = True, revision: str | None = None) -> None:
        super().__init__(name.removeprefix("hf-hub:"), revision)
        self.pretrained = pretrained

    @override
    def get_repository(self) -> str:
        """Return the hub repository of the weights. A name with no owner is looked up in timm's registry."""
        return self.name if "/" in self.name else self._get_registry_entry().hf_hub_id

    @override
    def pin_options(self) -> dict[str, str]:
        # timm's default weights for an architecture change between its releases, so the name is pinned too.
        return {"name": self._get_pinned_name(), **super().pin_options()} if self.pretrained else {}

    @override
    def get_key_options(self) -> dict[str, Any]:
        return {"layout": 2} if _REVISED_ARCHITECTURES.search(self.name) else {}

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        import timm

        if self.pretrained:
            network = self._create_pretrained()
        else:
            network = timm.create_model(self._get_architecture())
            _initialize_random_weights(network)
        pretrained_config = network.pretrained_cfg
        _, height, width = pretrained_config["input_size"]
        self.size, self.mean, self.std = (width, height), pretrained_config["mean"], pretrained_config["std"]
        self.resample = Image.Resampling[pretrained_config["interpolation"].upper()]
        # The last layer of CLIP's ResNets outputs their embedding. In other networks it outputs class logits.
        self.pre_logits = not isinstance(getattr(network, "head", None), timm.layers.AttentionPool2d)
        self.network = freeze_network(network, device, dtype)

    @override
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        from timm.models import PoolingVisionTransformer

        if isinstance(self.network, PoolingVisionTransformer):  # it returns, and normalizes, only its class tokens
            output, (feature_maps,) = self.network.forward_intermediates(pixels, indices=1)
            feature_maps = self.network.norm(feature_maps.movedim(1, -1)).movedim(-1, 1)
        else:
            output = self.network.forward_features(pixels)
            features = output[-1] if isinstance(output, list) else output  # the last of several branches or stages
            feature_maps = self._convert_to_feature_map(
                features.mT if type(self.network).__name__ == "EfficientViM" else features
            )
        try:
            pooled = self.network.forward_head(output, pre_logits=self.pre_logits)
        except (AttributeError, NotImplementedError) as error:
            raise self._build_unsupported_error("has no pooling head") from error
        if pooled.ndim != 2:
            raise self._build_unsupported_error(f"does not pool an image to a vector, but to {list(pooled.shape[1:])}")
        return pooled, feature_maps

    @override
    def get_stages(self) -> list[list[str]]:
        from timm.models import group_parameters

        classifier = self.network.pretrained_cfg.get("classifier") if self.pre_logits else None
        classifier_prefixes = tuple(
            f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier or ())
        )
        groups = group_parameters(self.network, self.network.group_matcher(coarse=True))
        *trunk, head = (
            [name for name in groups[depth] if not name.startswith(classifier_prefixes)] for depth in sorted(groups)
        )
        return [*trunk[:-1], trunk[-1] + head]

    def _convert_to_feature_map(self, output: Tensor) -> Tensor:
        """Return the [B, C, H, W] feature map of an NCHW, NHWC or [B, tokens, C] `output`."""
        if output.ndim == 4:
            is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
            return output.movedim(3, 1) if is_channels_last or output.shape[1] != self.network.num_features else output
        token_count = output.shape[1] - getattr(self.network, "num_prefix_tokens", 0) if output.ndim == 3 else 0
        width, height = self.size
        rows, columns = math.isqrt(token_count * height // width), math.isqrt(token_count * width // height)
        if min(rows, columns) < 2 or token_count - rows * columns > 1:  # some do not declare their class token
            raise self._build_unsupported_error(f"outputs no spatial feature map, but {list(output.shape[1:])}")
        return output[:, -rows * columns :].mT.unflatten(2, (rows, columns))  # class and register tokens come first

    def _build_unsupported_error(self, reason: str) -> UserError:
        return UserError(f"backbone.name={self.name} {reason}. Choose another timm model.")

    def _get_registry_entry(self) -> Any:
        """Return timm's `PretrainedCfg` for the name, which must have weights on the hub."""
        import timm

        self._get_architecture()
        try:
            entry = timm.models.get_pretrained_cfg(self.name)
        except RuntimeError:  # an unknown tag
            entry = None
        if entry is None or not entry.hf_hub_id:
            raise UserError(
                f"timm lists no weights on the Hugging Face hub for backbone.name={self.name}. "
                "Choose another of timm.list_pretrained(), or name a repository as OWNER/NAME."
            )
        return entry

    def _get_pinned_name(self) -> str:
        """Return the repository if it identifies the model, and otherwise the registry's ARCHITECTURE.TAG.

        A QuickGELU model shares its repository with the GELU one, and other owners' repositories have no timm config.
        """
        if "/" in self.name:
            return self.name
        entry = self._get_registry_entry()
        tagged_name = f"{entry.architecture}.{entry.tag}" if entry.tag else entry.architecture
        return entry.hf_hub_id if entry.hf_hub_id == f"timm/{tagged_name}" else tagged_name

    def _create_pretrained(self) -> Any:
        """Return the network with its pretrained weights."""
        import timm

        name, directory = self._get_pinned_name(), self.download_files("model.safetensors")
        overlay = {"file": str(directory / "model.safetensors"), "custom_load": False}
        try:
            if "/" in name:
                return timm.create_model(f"local-dir:{directory}", pretrained=True)
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
        except (KeyError, RuntimeError) as error:
            raise self._build_unsupported_error(f"cannot be loaded by timm ({error!r:.200})") from error

    def _get_architecture(self) -> str:
        """Return the architecture in the name, or raise `UserError` if timm does not have it."""
        import timm

        architecture = self.name.rpartition("/")[2].partition(".")[0]
        if not timm.is_model(architecture):
            raise UserError(f"timm has no model '{self.name}'. Set backbone.name to one of timm.list_pretrained().")
        return architecture


@register("backbone", "vgg")
class VGGBackbone(TimmBackbone):
    """VGG (Simonyan and Zisserman, 2015), whose fc7 activations are the features of the image and of each box.

    The input of a box's fc6 is a 7x7 RoIAlign of conv5, as in Fast R-CNN (Girshick, 2015), which uses RoIPool.
    """

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        from timm.models import VGG

        super().load(device, dtype)
        if not isinstance(self.network, VGG):
            raise UserError(f"backbone.kind=vgg needs a VGG; got backbone.name={self.name}. Set backbone.kind=timm.")

    @override
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        conv5 = self.network.features[:-1](pixels)
        return self._compute_fc7(self.network.features[-1](conv5)), conv5

    @override
    def pool_boxes(self, feature_maps: Tensor, boxes: Tensor) -> Tensor:
        return self._compute_fc7(apply_roi_align(feature_maps, boxes, output_size=7))

    def _compute_fc7(self, feature_maps: Tensor) -> Tensor:
        # timm keeps fc6 and fc7 as convolutions. As matrix products they are several times faster.
        hidden = feature_maps.permute(0, 2, 3, 1).flatten(1)
        for layer in (self.network.pre_logits.fc1, self.network.pre_logits.fc2):
            hidden = nn.functional.linear(hidden, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias).relu()
        return hidden


def _initialize_random_weights(network: nn.Module) -> None:
    """Set random weights that a checkpoint need not store, because NumPy never changes `RandomState`'s stream."""
    random_state = np.random.RandomState(0)
    for name, parameter in sorted(network.named_parameters()):
        if parameter.ndim > 1:
            parameter.data.copy_(
                torch.from_numpy(random_state.standard_normal(parameter.shape)) / parameter[0].numel() ** 0.5
            )
        else:
            parameter.data.fill_(0 if name.endswith("bias") else 1)
