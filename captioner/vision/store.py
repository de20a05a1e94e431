"""Features on disk, looked up by the digest of the image file."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioner.errors import UserError
from captioner.storage.cache import get_cache_directory
from captioner.storage.digests import compute_digest
from captioner.storage.files import remove_partial_files
from captioner.storage.json_files import read_json, write_json
from captioner.storage.locks import try_lock
from captioner.storage.shards import Shard, Shards
from captioner.structures import FeatureWidths, Regions

FORMAT = 1
_KEY_FILE = "key.json"
_HARDWARE_FIELDS = ("device", "dtype")
# The values of those fields of a key, in the order in which other hardware's shards are searched.
_HARDWARE = [
    {"device": device, "dtype": dtype}
    for dtype in ("torch.float32", "torch.bfloat16")
    for device in ("cuda", "cpu", "mps", "xpu")
]


class FeatureStore(Shards[int]):
    """The features of the extractor that `key` describes.

    `entries` maps an image's digest to whatever else determines its features, such as its name in a file of boxes.
    It is read at each look-up. An image that it lacks is looked up by its digest alone.

    Shards are written to `directory`, which is specific to the `device` and `dtype` of `key`. They are read from there
    first, and then from the directories of the same extractor on other hardware, whose features differ by rounding.
    """

    def __init__(self, key: Mapping[str, Any], entries: Mapping[str, str] | None = None) -> None:
        self.key, self.entries = {"format": FORMAT, **key}, entries
        root = get_cache_directory() / "features"
        super().__init__(root / compute_digest(self.key))
        portable_key = {name: value for name, value in self.key.items() if name not in _HARDWARE_FIELDS}
        self._lock_directory = root / compute_digest(portable_key) / "locks"  # the same on all hardware
        variants = {root / compute_digest(self.key | hardware): hardware for hardware in _HARDWARE if "device" in key}
        self._other_hardware = {path: hardware for path, hardware in variants.items() if path != self.directory}
        self.refresh()

    def refresh(self) -> None:
        """Index the shards that are new to this process, whichever hardware has written them."""
        super().refresh()
        for directory in self._other_hardware:
            for path in sorted(set(directory.glob("*.safetensors")) - self._shards.keys()):
                self._open_shard(path)

    def count_by_other_hardware(self, images: Iterable[str]) -> dict[str, int]:
        """Return how many of the stored `images` each other kind of hardware extracted, such as `cpu float32`."""
        counts = Counter(self._get_rows(self._get_row_key(image))[0].path.parent for image in images)
        return {
            f"{hardware['device']} {hardware['dtype'].removeprefix('torch.')}": counts[directory]
            for directory, hardware in self._other_hardware.items()
            if counts[directory]
        }

    def __contains__(self, image: str) -> bool:
        return self._find_rows(self._get_row_key(image)) is not None

    @cached_property
    def widths(self) -> FeatureWidths:
        """The feature widths, from a verified shard. The store must hold an image."""
        shard = next(filter(self._verify_shard, list(self._shards.values())))
        return FeatureWidths(*shard.metadata["widths"])

    def read_regions(self, images: Sequence[str]) -> Regions:
        """Return the regions of the stored `images`, which are digests."""
        rows = [self._get_rows(self._get_row_key(image)) for image in images]
        columns = (np.stack([shard.arrays[field][row] for shard, row in rows]) for field in Regions._fields)
        return Regions(*map(torch.from_numpy, columns))

    def find_shared_boxes(self, images: Sequence[str]) -> Tensor | None:
        """Return the NaN-padded [B, R - 1, 4] boxes of `images` from a store that differs only in its backbone.

        The result is None if no such store has them all. Detection costs more than most backbones, so reuse pays.
        """
        for sibling in self._siblings:
            if all(image in sibling for image in images):
                _, boxes, mask = sibling.read_regions(images)
                return boxes.masked_fill(~mask[..., None], torch.nan)[:, 1:]
        return None

    def get_lock_path(self, images: Sequence[str]) -> Path:
        """Return the lock file that a process holds while it extracts `images`."""
        return self._lock_directory / compute_digest(list(map(self._get_row_key, images)))

    def add_missing_regions(self, images: Sequence[str], regions: Regions, widths: FeatureWidths) -> None:
        """Write the `regions` of those `images` that no process, on any hardware, has stored in the meantime.

        A second row for an image could take precedence over the first, and so change the inputs of a resumed run.
        """
        with try_lock(self._lock_directory / "write", timeout=-1):
            self.refresh()
            if rows := [row for row, image in enumerate(images) if image not in self]:
                self.add_regions([images[row] for row in rows], regions.select(rows), widths)

    def add_regions(self, images: Sequence[str], regions: Regions, widths: FeatureWidths) -> None:
        """Write one shard with the `regions` of `images`, which are digests."""
        if _read_key(self.directory) is None:
            write_json(self.directory / _KEY_FILE, self.key)
        row_keys = list(map(self._get_row_key, images))
        path = self.directory / f"{compute_digest(row_keys)}.safetensors"
        remove_partial_files(self.directory, path.name)
        self._write_shard(path, self._to_tensors(regions), {"images": row_keys, "widths": widths})

    def _to_tensors(self, regions: Regions) -> dict[str, Tensor]:
        """Return the named tensors of the shard that holds `regions`."""
        return regions._asdict()

    def _get_row_key(self, image: str) -> str:
        return f"{image} {self.entries[image]}" if self.entries and image in self.entries else image

    @cached_property
    def _siblings(self) -> list["FeatureStore"]:
        """The stores in the cache whose keys differ from this one's in the backbone, and otherwise only in hardware."""
        hardware = {name: self.key[name] for name in _HARDWARE_FIELDS if name in self.key}
        keys = [key | hardware for key in map(_read_key, sorted(self.directory.parent.glob("*/"))) if key]
        return [
            FeatureStore(key, self.entries)
            for key in {compute_digest(key): key for key in keys}.values()
            if key != self.key and {**key, "backbone": self.key["backbone"]} == self.key
        ]

    def _list_rows(self, shard: Shard) -> Iterable[tuple[str, int]]:
        row_keys = shard.metadata["images"]
        if any(len(shard.arrays[field]) != len(row_keys) for field in Regions._fields):
            raise ValueError(f"{shard.path} must have one row for each of its {len(row_keys)} images.")
        return ((row_key, row) for row, row_key in enumerate(row_keys))


def _read_key(directory: Path) -> dict[str, Any] | None:
    """Return the key of the store in `directory`, or None if it is absent or does not hash to the directory's name."""
    try:
        key = read_json(directory / _KEY_FILE)
    except UserError:
        return None
    return key if compute_digest(key) == directory.name else None
