"""Computes what a vision-language model reads of an image: its frozen tower's output, or else its pixels."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import batched
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor

from captioner.config.vlm_schema import AUTO_REVISION, VlmConfig
from captioner.nn.pretrained import get_batch_size
from captioner.runtime.devices import get_fast_dtype
from captioner.runtime.prefetch import map_prefetched
from captioner.structures import FeatureWidths
from captioner.vision.extractor import Extractor
from captioner.vision.images import ImageSource, open_image
from captioner.vision.vlm_store import VlmFeatureStore, collate_without_prompts
from captioner.vlm import tower
from captioner.vlm.inputs import ImageInput
from captioner.vlm.loading import reads_features
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.source import resolve_source
from captioner.vlm.tuning import TuningOptions

_FEATURE_CHUNK_SIZE, _PIXEL_CHUNK_SIZE = 50, 8  # images per batch, in inference and evaluation

_build_processor = lru_cache(maxsize=4)(VlmProcessor)


def load_processor(config: VlmConfig) -> VlmProcessor:
    """Return the processor of the model that `config` names. Equal sections share one."""
    source = resolve_source(config.name, None if config.revision == AUTO_REVISION else config.revision)
    return _build_processor(source, config.resolution, config.tiles)


def get_tuning_options(config: VlmConfig) -> TuningOptions:
    """Return the options of `config` that select the trained weights."""
    return TuningOptions(config.kind, config.lora_rank, config.lora_alpha, config.lora_dropout, config.train_vision)


class VlmExtractor(Extractor):
    """The `Extractor` of the model that `config` describes. Its batches are `VlmInputs` without prompts.

    If `reads_features` is false the generator runs the tower itself, so the batches hold pixels and are not stored.
    """

    store_class = VlmFeatureStore
    widths = FeatureWidths(1, 0)  # no layer is built from them

    def __init__(self, config: VlmConfig, device: torch.device) -> None:
        self.config, self.processor = config, load_processor(config)
        self.reads_features = reads_features(self.processor, get_tuning_options(config), config.fast_path)
        self.device, self.dtype = device, get_fast_dtype(device)
        self.chunk_size = _FEATURE_CHUNK_SIZE if self.reads_features else _PIXEL_CHUNK_SIZE
        self.precomputed = self.region_file = None
        self.description = {
            "regions": {"kind": "whole"},
            "backbone": {
                "kind": "vlm",
                "revision": self.processor.source.revision,
                "resolution": config.resolution,
                "tiles": config.tiles,
                "reads_features": self.reads_features,
            },
        }

    @property
    @override
    def key(self) -> dict[str, Any]:
        hardware = {"device": self.device.type, "dtype": str(self.dtype)}
        return {"backbone": self.description["backbone"], "revision": tower.REVISION, **hardware}

    @override
    def extract_batches(self, sources: Sequence[ImageSource], boxes: Tensor | None = None) -> Iterator[Any]:
        """Yield the inputs of `sources`, in order, in batches on the CPU. `boxes` is ignored."""
        batch_size = get_batch_size(self.device)
        pixels = map_prefetched(self.load_pixels, sources, torch.get_num_threads(), prefetch_count=batch_size)
        for batch in batched(pixels, batch_size):
            yield collate_without_prompts(self._tower.encode_images(batch) if self.reads_features else batch)

    def load_pixels(
        self, source: ImageSource, transform: Callable[[Image.Image], Image.Image] | None = None
    ) -> ImageInput:
        """Return the pixels of `source` as the model's processor prepares them, after the optional `transform`."""
        with open_image(source) as image:
            return self.processor.process_image(transform(image) if transform else image)

    def encode_prompts(self, texts: Sequence[str | None]) -> list[Tensor]:
        """Return the token ids [P] of the whole prompt for each of `texts`, which are the images' own prompts."""
        return [self.processor.encode_prompt(self.config.format_prompt(text)) for text in texts]

    @cached_property
    def _tower(self) -> tower.VisionTower:
        return tower.VisionTower(self.processor, self.device, self.dtype)
