"""The base class of users' files that map an image's name to its boxes, and optionally to their features."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from captioner.errors import UserError, format_list
from captioner.storage.digests import compute_file_digests
from captioner.vision.images import ImageSource, get_path

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")
# A box that extends beyond the image by more than this fraction of its side was measured at another image size.
_MAX_OVERHANG = 0.25

log = logging.getLogger(__name__)


class RegionEntry(NamedTuple):
    """The record of one image."""

    boxes: np.ndarray  # [n, 4]: x0, y0, x1, y1 in pixels
    size: tuple[float, float] | None = None  # the image's width and height for `boxes`, if the file states them
    features: np.ndarray | None = None  # [n, D]


class RegionFile:
    """The entries at `path`, which is the value of `config_key`. A subclass implements `get_names` and `read_entry`."""

    def __init__(self, path: Path, config_key: str) -> None:
        self.path, self.config_key = path, config_key

    def get_names(self) -> Collection[str]:
        """Return the names of all entries, normalized by `normalize_name`."""
        raise NotImplementedError

    def read_entry(self, name: str) -> RegionEntry:
        """Return the entry for `name`, which is one of `get_names()`."""
        raise NotImplementedError

    def find_name(self, image_path: Path) -> str | None:
        """Return the name of the entry for `image_path`, or None if there is none.

        The longest matching suffix of the path is preferred, then the file's stem, then the COCO id in the stem.
        """
        parts = normalize_name(str(image_path.absolute())).split("/")
        stem = Path(parts[-1]).stem
        candidates = [*("/".join(parts[start:]) for start in range(len(parts))), stem]
        if coco_match := _COCO_NAME.fullmatch(stem):
            candidates.append(str(int(coco_match[1])))
        names = self.get_names()
        return next((candidate for candidate in candidates if candidate in names), None)

    def resolve_names(self, sources: Sequence[ImageSource]) -> list[str]:
        """Return the entry name of each of `sources`, or raise one `UserError` that lists all that have no entry."""
        paths = [path for path in map(get_path, sources) if path is not None]
        if len(paths) < len(sources):
            raise UserError(
                f"{self.config_key} looks up images by file name, which bytes, an array or a PIL image lack. "
                "Pass paths."
            )
        names = [self.find_name(path) for path in paths]
        if missing := [path for path, name in zip(paths, names, strict=True) if name is None]:
            raise UserError(
                f"{self.path} has no entry for {len(missing)} of the images:\n{format_list(missing)}\n"
                f"Its entries have names like {next(iter(self.get_names()))!r}. Set {self.config_key} to a file that "
                "has these images, or exclude them (from a dataset, with data.exclude=FILE)."
            )
        return [name for name in names if name is not None]

    def normalize_boxes(self, name: str, entry: RegionEntry, image_size: tuple[float, float], count: int) -> Tensor:
        """Return the first `count` boxes of `entry` as [count, 4] fractions, clipped to the image and padded with NaN.

        `image_size` (width, height) applies if the entry states no size. `name` is for the error message.
        """
        boxes = torch.tensor(entry.boxes[:count] / np.tile(entry.size or image_size, 2), dtype=torch.float32)
        if entry.size is None and ((boxes - 0.5).abs() > 0.5 + _MAX_OVERHANG).any():
            raise UserError(
                f"In {self.path}, {name} has a box far outside its {image_size[0]}x{image_size[1]} pixels. "
                "Use the images that the boxes were measured on, at that size."
            )
        return pad_boxes(boxes.clamp(0, 1), count)

    def warn_about_duplicates(self, files: Mapping[str, Path]) -> None:
        """Warn if one of `files` (image digest to path) has a byte-identical copy nearby whose entry differs.

        A split identifies an image by its digest, so it uses one entry for an image that it holds under two names.
        """
        used_paths = set(files.values())
        file_sizes = {path.stat().st_size for path in used_paths}
        candidates = [
            path
            for directory in sorted({path.parent for path in used_paths})
            for path in sorted(directory.iterdir())
            if path not in used_paths and path.is_file() and path.stat().st_size in file_sizes and self.find_name(path)
        ]
        conflicts = []
        for path, digest in zip(candidates, compute_file_digests(candidates), strict=True):
            if digest in files:
                entries = map(self.read_entry, self.resolve_names([path, files[digest]]))
                if not all(map(np.array_equal, *entries)):
                    conflicts.append(f"{path} is {files[digest]}")
        if conflicts:
            log.warning(
                "%s has different entries for identical image files:\n%s\n"
                "A split that has both files uses the second one's entry. Exclude one with data.exclude=FILE.",
                self.path,
                format_list(conflicts),
            )


def normalize_name(name: str) -> str:
    """Return the relative path `name` in a platform-independent form: NFC, forward slashes and no leading `./`."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def pad_boxes(boxes: Tensor, count: int) -> Tensor:
    """Return `boxes` [n, 4] as [count, 4], truncated or padded with rows of NaN."""
    return torch.nn.functional.pad(boxes[:count], (0, 0, 0, max(0, count - len(boxes))), value=torch.nan)
