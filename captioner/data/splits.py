"""Split assignment for data sets that have no captioned test split."""

import hashlib
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from captioner.data.corpus import ImageId, SplitGenerator, Splits
from captioner.data.readers.karpathy_file import read_karpathy_file
from captioner.data.readers.layout import find_path
from captioner.data.readers.records import reject_invalid_entries
from captioner.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SeededSplits:
    """Hashes each image's id and `seed` to a position in [0, 1), so adding or removing images moves no other image.

    `val_share` is the fraction at the low end and `test_share` that at the high end, so changing one does not affect
    the other.
    """

    val_share: float = 0.1
    test_share: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.val_share >= 0 and self.test_share >= 0 and self.val_share + self.test_share <= 1):
            raise UserError(
                "data.val_share and data.test_share must be fractions, such as 0.1, whose sum is at most 1; "
                f"got {self.val_share} and {self.test_share}."
            )

    def assign_splits(self, ids: Iterable[ImageId]) -> Splits:
        """Return a split for each of `ids`. Every split with a positive share gets at least one image."""
        positions = {image_id: int.from_bytes(_hash_key(f"{self.seed}:{image_id}")[:6]) / 2**48 for image_id in ids}
        ordered_ids = sorted(positions, key=positions.__getitem__)
        image_count = len(ordered_ids)
        val_count = sum(position < self.val_share for position in positions.values())
        test_count = sum(position >= 1 - self.test_share for position in positions.values())
        # With few images, a split may be empty by chance. It then takes the nearest image of another split.
        min_val, min_test = int(self.val_share > 0), int(self.test_share > 0)
        min_train = int(self.val_share + self.test_share < 1)
        if image_count < min_val + min_test + min_train:
            raise UserError(f"Too few images to split: {image_count}. Add more, so that each split has at least one.")
        val_count = min(max(val_count, min_val), image_count - min_train - min_test)
        test_count = min(max(test_count, min_test), image_count - min_train - val_count)
        names = ["val"] * val_count + ["train"] * (image_count - val_count - test_count) + ["test"] * test_count
        source = f"captioner's split with seed {self.seed}: {val_count} val and {test_count} test images"
        generator = SplitGenerator(frozenset(ordered_ids), self.assign_splits)
        return Splits(dict(zip(ordered_ids, names, strict=True)), source, generator)

    def fill_missing_splits(self, assigned: Mapping[Any, str], source: str) -> Splits:
        """Return `assigned` with a val split taken from train if it has none, and a test split if it has only train.

        `assigned` maps image ids to splits, and `source` describes where it comes from.
        """
        split_names = set(assigned.values())
        if "val" in split_names or "train" not in split_names:
            return Splits(dict(assigned), source)
        splitter = replace(self, test_share=0) if "test" in split_names else self
        train_ids = frozenset(image_id for image_id, split in assigned.items() if split == "train")

        def partition_train(ids: Collection[ImageId]) -> Splits:
            generated = splitter.assign_splits(ids)
            return Splits(
                {**assigned, **generated.by_id},
                f"{source}, with train divided by {generated.source}",
                SplitGenerator(train_ids, partition_train),
            )

        return partition_train(train_ids)


def read_karpathy_splits(root: Path, dataset: str, ids: Collection[ImageId]) -> Splits | None:
    """Return Karpathy's splits of `ids`, or None if `root` has no `dataset_{dataset}.json`.

    Images that the file does not list get no split.
    """
    directories = ("", "annotations/", "caption_datasets/", "karpathy/")
    path = find_path(root, [f"{directory}dataset_{dataset}.json" for directory in directories])
    if path is None:
        return None
    file = read_karpathy_file(path)
    file_splits = {str(image.id): image.split for image in file.images}
    conflicts = {f"{image.id} is in two splits" for image in file.images if file_splits[str(image.id)] != image.split}
    reject_invalid_entries(path, sorted(conflicts), "each image must have one split")
    splits = {image_id: file_splits[str(image_id)] for image_id in ids if str(image_id) in file_splits}
    if not splits:
        raise UserError(f"{path} names none of the images in {root}. Remove it, or replace it with the matching file.")
    if len(splits) < len(ids):
        log.info("Excluded %d images that are in no split of %s.", len(ids) - len(splits), path.name)
    return Splits(splits, file.split_source)


def sort_by_hash(ids: Iterable[ImageId]) -> list[ImageId]:
    """Return `ids` in a pseudorandom order that needs no seed and is the same on every platform.

    Sorting by id would split Flickr's photos by upload date.
    """
    return sorted(ids, key=_hash_key)


def _hash_key(key: ImageId) -> bytes:
    return hashlib.sha256(str(key).encode()).digest()
