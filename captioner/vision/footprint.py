"""Estimates the size of the feature store without loading a network's weights."""

import torch

from captioner.config.schema import BackboneConfig, RegionsConfig
from captioner.errors import UserError
from captioner.registry import build_component
from captioner.storage.json_files import read_json
from captioner.structures import FeatureWidths
from captioner.vision.backbones.base import Backbone
from captioner.vision.backbones.siglip import SiglipBackbone
from captioner.vision.backbones.timm_models import TimmBackbone, VGGBackbone

_FEATURE_BYTES = 2  # fp16
_BOX_AND_MASK_BYTES = 4 * 4 + 1
_SIGLIP_DEFAULT_WIDTH = 768  # transformers omits a default value from config.json


def estimate_bytes_per_image(regions: RegionsConfig, backbone: BackboneConfig) -> int | None:
    """Return the bytes that one image takes in the store of the extractor with these config sections.

    The result is None if a component's output shape is known only by running it, or if the backbone's config.json
    cannot be downloaded.
    """
    options = regions.to_dict()  # the schema does not declare a component's own options
    size_or_count = {"whole": 0, "grid": options.get("size")}.get(regions.kind, options.get("count"))
    widths = _infer_widths(build_component("backbone", backbone, trust_code=True))
    if widths is None or not isinstance(size_or_count, int):
        return None
    region_count = 1 + (size_or_count**2 if regions.kind == "grid" else size_or_count)
    width = widths.whole if region_count == 1 or options.get("crop") else max(widths)
    return region_count * (_FEATURE_BYTES * width + _BOX_AND_MASK_BYTES)


def _infer_widths(backbone: Backbone) -> FeatureWidths | None:
    if isinstance(backbone, SiglipBackbone):
        try:
            model_config = read_json(backbone.download_files() / "config.json")
        except UserError:
            return None
        width = model_config.get("vision_config", model_config).get("hidden_size", _SIGLIP_DEFAULT_WIDTH)
        return FeatureWidths(width, width)
    if not isinstance(backbone, TimmBackbone):
        return None
    import timm

    try:
        with torch.device("meta"):
            network = timm.create_model(backbone.name.removeprefix("timm/"))
    except (RuntimeError, ValueError):  # a repository that is not in timm's registry
        return None
    has_attention_pool = isinstance(getattr(network, "head", None), timm.layers.AttentionPool2d)
    image_width = network.head.out_features if has_attention_pool else network.head_hidden_size
    return FeatureWidths(image_width, image_width if isinstance(backbone, VGGBackbone) else network.num_features)
