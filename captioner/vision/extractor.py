"""Computes the `Regions` of images. The feature store caches the result, and inference calls it directly."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from captioner.config.fields import Role
from captioner.config.schema import TrainConfig
from captioner.errors import UserError
from captioner.nn.pretrained import get_batch_size
from captioner.registry import Spec, build_component, check_type
from captioner.runtime.devices import get_fast_dtype, inference_context
from captioner.runtime.prefetch import map_in_chunks, map_prefetched
from captioner.structures import FeatureWidths, Regions
from captioner.vision.backbones.base import Backbone
from captioner.vision.backbones.bottom_up import BottomUp
from captioner.vision.images import ImageSource, open_image
from captioner.vision.proposers.base import Proposer
from captioner.vision.region_file import RegionFile
from captioner.vision.store import FeatureStore

# Increment this with any code change that alters features, so that stored features are not mixed with new ones.
REVISION = 2
# The config keys that are paths of the extractor's files, such as regions.file.
FILE_KEYS = tuple(
    key
    for key in TrainConfig.iterate_keys()
    if key.startswith(("regions.", "backbone.")) and Role.PATH in TrainConfig.get_roles(key)
)
_PREFETCH_COUNT = 64  # images


class Extractor:
    """A proposer and a backbone, which map images to `Regions`. Their weights are loaded when first needed.

    `description` has the `regions` and `backbone` sections of a config, as plain mappings. The attribute of that name
    adds every pinned and fitted option, so it builds an identical extractor. `trust_code` allows a `kind` that is an
    import path. `fine_tuned_weights` replace the backbone's weights of the same names, and `training_images` are for a
    backbone that is fitted to them.
    """

    widths: FeatureWidths  # set by the first batch
    store_class = FeatureStore

    def __init__(
        self,
        description: Spec,
        device: torch.device,
        trust_code: bool = False,
        fine_tuned_weights: Mapping[str, Tensor] | None = None,
        training_images: Sequence[Path] = (),
    ) -> None:
        backbone_spec = description["backbone"]
        self.backbone: Backbone = build_component("backbone", backbone_spec, trust_code=trust_code)
        # Precomputed features include their boxes, so the `regions` section is ignored.
        self.precomputed = self.backbone if isinstance(self.backbone, BottomUp) else None
        regions_spec: dict[str, Any] = {"kind": "whole"} if self.precomputed else dict(description["regions"])
        self.backbone.crop = regions_spec.pop("crop", False)
        check_type("regions.crop", self.backbone.crop, bool)
        self.proposer: Proposer = build_component("regions", regions_spec, trust_code=trust_code)
        crop_option = {"crop": True} if self.backbone.crop else {}
        self.description = {
            "regions": {**regions_spec, **self.proposer.pin_options(), **crop_option},
            "backbone": {**backbone_spec, **self.backbone.pin_options(), **self.backbone.fit_options(training_images)},
        }
        self.region_file: RegionFile | None = (self.precomputed or self.proposer).region_file
        self.device, self.dtype = device, get_fast_dtype(device)
        self.fine_tuned_weights = fine_tuned_weights
        self._worker_count = torch.get_num_threads()
        self._loaded_components: list[Backbone | Proposer] = []

    @property
    def key(self) -> dict[str, Any]:
        """The store key: everything besides the image that determines the features. Files enter by digest, not path."""
        regions, backbone = (
            {name: value for name, value in self.description[group].items() if f"{group}.{name}" not in FILE_KEYS}
            for group in ("regions", "backbone")
        )
        if self.precomputed:
            return {"backbone": backbone, "revision": REVISION}
        backbone |= self.backbone.get_key_options()
        if regions.pop("crop", False):
            backbone["crop"] = True  # stores whose keys differ only under "backbone" share their boxes
        if self.fine_tuned_weights:
            weights = {name: weight.contiguous() for name, weight in self.fine_tuned_weights.items()}
            backbone["tuned"] = hashlib.sha256(safetensors.torch.save(weights)).hexdigest()
        hardware = {"device": self.device.type, "dtype": str(self.dtype)}
        return {"regions": regions, "backbone": backbone, "revision": REVISION, **hardware}

    def extract_batches(self, sources: Sequence[ImageSource], boxes: Tensor | None = None) -> Iterator[Regions]:
        """Return an iterator over the regions of `sources`, in order, in batches on the CPU.

        `boxes` [B, R - 1, 4], as fractions of each image, replace the proposer's. A row of NaN is padding, and is
        masked. The arguments are validated before the iterator is returned.
        """
        if boxes is not None:
            if self.precomputed:
                raise UserError(
                    "Precomputed features exist only for their own boxes, so they cannot describe other boxes. "
                    "Use a run whose backbone is a network."
                )
            if boxes.ndim != 3 or boxes.shape[::2] != (len(sources), 4):
                raise UserError(f"boxes must have the shape [{len(sources)}, n, 4]; got {list(boxes.shape)}.")
            boxes = boxes.float().cpu()
        elif self.region_file is not None:
            self.region_file.resolve_names(sources)  # reports all images without an entry at once
        if self.precomputed:
            return self._read_batches(self.precomputed, sources)
        return self._compute_batches(sources, boxes)

    def _map_in_threads[T, U](self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        map_items = map_in_chunks if self.device.type == "cpu" else map_prefetched
        return map_items(function, items, self._worker_count, _PREFETCH_COUNT)

    def _read_batches(self, precomputed: BottomUp, sources: Sequence[ImageSource]) -> Iterator[Regions]:
        batch_size = get_batch_size(self.device)
        entries = self._map_in_threads(precomputed.read_features, sources)
        while batch := list(islice(entries, batch_size)):
            yield self._build_regions(*map(torch.stack, zip(*batch, strict=True)))

    def _load_once(self, component: Backbone | Proposer) -> None:
        if component not in self._loaded_components:
            component.load(self.device, self.dtype)
            self._loaded_components.append(component)
            if component is self.backbone and self.fine_tuned_weights:
                self.backbone.network.load_state_dict(self.fine_tuned_weights, strict=False)

    def _compute_batches(self, sources: Sequence[ImageSource], boxes: Tensor | None) -> Iterator[Regions]:
        self._load_once(self.backbone)
        if boxes is None:
            self._load_once(self.proposer)

        def load_inputs(source: ImageSource) -> tuple[Tensor, Tensor | None]:
            with open_image(source) as image:
                return self.backbone.prepare(image), self.proposer.prepare(image, source) if boxes is None else None

        batch_size = get_batch_size(self.device)
        inputs = self._map_in_threads(load_inputs, sources)
        for start in range(0, len(sources), batch_size):
            batch = slice(start, start + batch_size)
            pixels, proposer_inputs = zip(*islice(inputs, batch_size), strict=True)
            with inference_context(self.device, self.dtype):
                batch_boxes = self.proposer.propose(proposer_inputs) if boxes is None else boxes[batch]
            if self.backbone.crop and batch_boxes.shape[1]:
                image_features, _ = self._run_backbone(pixels, batch_boxes[:, :0])
                box_features = self._encode_crops(sources[batch], batch_boxes, image_features)
            else:
                image_features, box_features = self._run_backbone(pixels, batch_boxes.nan_to_num())
            yield self._build_regions(image_features, box_features, batch_boxes)

    def _run_backbone(self, pixels: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image features [B, D] and box features [B, R - 1, D'] of B [H, W, 3] images."""
        image_count = len(pixels)
        if image_count == 1:  # a matrix product with one row uses another kernel, which rounds differently
            pixels, boxes = [*pixels] * 2, boxes.repeat(2, 1, 1)
        with inference_context(self.device, self.dtype):
            image_features, box_features = self.backbone(
                torch.stack(list(pixels)).to(self.device), boxes.contiguous().to(self.device)
            )
        return image_features[:image_count], box_features[:image_count]

    def _encode_crops(self, sources: Sequence[ImageSource], boxes: Tensor, image_features: Tensor) -> Tensor:
        """Return [B, R - 1, D]: the backbone's pooled output for each box, cropped from the full-size image.

        The images are decoded again, because a batch of full-size images may not fit in memory.
        """
        indices, batch_size = _compute_box_mask(boxes).nonzero(), get_batch_size(self.device)
        requests = zip(sources, (rows[_compute_box_mask(rows)].clamp(0, 1).tolist() for rows in boxes), strict=True)
        crops = chain.from_iterable(self._map_in_threads(lambda request: self.backbone.load_crops(*request), requests))
        box_features = image_features.new_zeros(*boxes.shape[:2], image_features.shape[1])
        for start in range(0, len(indices), batch_size):
            image_indices, box_indices = indices[start : start + batch_size].to(self.device).unbind(1)
            pixels, no_boxes = list(islice(crops, batch_size)), torch.empty(len(image_indices), 0, 4)
            box_features[image_indices, box_indices] = self._run_backbone(pixels, no_boxes)[0]
        return box_features

    def _build_regions(self, image_features: Tensor, box_features: Tensor, boxes: Tensor) -> Regions:
        """Return fp16 `Regions` on the CPU, in which region 0 is the whole image, and record the feature widths."""
        self.widths = FeatureWidths(image_features.shape[-1], box_features.shape[-1])
        boxes = torch.cat([torch.tensor([0.0, 0.0, 1.0, 1.0]).expand(len(boxes), 1, 4), boxes], dim=1)
        mask = _compute_box_mask(boxes)
        features = stack_region_features(image_features, box_features, mask.to(image_features.device)).half().cpu()
        if not features.isfinite().all():
            raise UserError("The backbone's features are not finite in half precision. Choose another backbone.")
        return Regions(features, boxes.masked_fill(~mask[..., None], 0), mask)


def describe_extractor(config: TrainConfig) -> dict[str, Any]:
    """Return the `description` of the `Extractor` that `config` selects."""
    return {"regions": config.regions.to_dict(), "backbone": config.backbone.to_dict()}


def relocate_files(description: Spec, locations: Spec) -> dict[str, Any]:
    """Return a copy of an extractor's `description` with the file paths that `locations` sets.

    `locations` has the same structure. Of `FILE_KEYS`, only those that are set in both are replaced.
    """
    groups = {group: dict(options) for group, options in description.items()}
    for group, name in (key.split(".") for key in FILE_KEYS):
        if groups[group].get(name) and (path := locations.get(group, {}).get(name)):
            groups[group][name] = path
    return groups


def stack_region_features(image_features: Tensor, box_features: Tensor, mask: Tensor) -> Tensor:
    """Return the fp32 [B, R, max(D, D')] stack of `image_features` [B, D] and `box_features` [B, R - 1, D'].

    The narrower features are padded with zeros, and the regions at which `mask` [B, R] is False are zero.
    """
    width = max(image_features.shape[-1], box_features.shape[-1])
    padded = [
        torch.nn.functional.pad(features.float(), (0, width - features.shape[-1]))
        for features in (image_features[:, None], box_features)
    ]
    return torch.cat(padded, dim=1).masked_fill_(~mask[..., None], 0)


def _compute_box_mask(boxes: Tensor) -> Tensor:
    """Return True for each of `boxes` [..., 4] that is not NaN padding."""
    return ~boxes.isnan().any(-1)
