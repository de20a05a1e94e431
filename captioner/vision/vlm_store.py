"""The output of a vision-language model's tower on disk. The number of rows varies between images."""

from collections.abc import Iterable, Sequence
from typing import Any, override

import torch
from torch import Tensor

from captioner.storage.shards import Shard
from captioner.vision.store import FeatureStore
from captioner.vlm.inputs import ImageInput, VlmInputs

_FIELDS = ("features", "layout")


def collate_without_prompts(images: Sequence[ImageInput]) -> Any:
    """Return the `VlmInputs` of `images`, whose prompts are empty until `attach_prompts` replaces them."""
    return VlmInputs.collate(images, [torch.empty(0, dtype=torch.long)] * len(images))


def attach_prompts(inputs: Any, prompts: Sequence[Tensor]) -> Any:
    """Return the `VlmInputs` `inputs` with `prompts`, the token ids [P] of each image's prompt."""
    prompt = torch.nn.utils.rnn.pad_sequence(list(prompts), batch_first=True, padding_value=-1)
    return inputs._replace(prompt=prompt.to(inputs.mask.device))


class VlmFeatureStore(FeatureStore):
    """A `FeatureStore` of `VlmInputs`. A shard concatenates each field over its images, and holds their offsets."""

    @override
    def read_regions(self, images: Sequence[str]) -> Any:
        return collate_without_prompts([self._read_image(image) for image in images])

    @override
    def find_shared_boxes(self, images: Sequence[str]) -> None:
        return None

    def _read_image(self, image: str) -> ImageInput:
        shard, row = self._get_rows(self._get_row_key(image))
        spans = (slice(*shard.arrays[f"{field}_offsets"][row : row + 2]) for field in _FIELDS)
        return ImageInput(
            *(torch.tensor(shard.arrays[field][span]) for field, span in zip(_FIELDS, spans, strict=True))
        )

    @override
    def _to_tensors(self, regions: Any) -> dict[str, Tensor]:
        tensors = {}
        for field, mask in zip(_FIELDS, (regions.mask, regions.layout >= 0), strict=True):
            tensors[field] = getattr(regions, field)[mask]
            tensors[f"{field}_offsets"] = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        return tensors

    @override
    def _list_rows(self, shard: Shard) -> Iterable[tuple[str, int]]:
        row_keys = shard.metadata["images"]
        if any(len(shard.arrays[f"{field}_offsets"]) != len(row_keys) + 1 for field in _FIELDS):
            raise ValueError(f"{shard.path} must have offsets for each of its {len(row_keys)} images.")
        return ((row_key, row) for row, row_key in enumerate(row_keys))
