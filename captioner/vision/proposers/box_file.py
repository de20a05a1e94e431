"""Boxes from a JSON file."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captioner.errors import UserError, format_list
from captioner.registry import register
from captioner.storage.json_files import read_json
from captioner.vision.images import ImageSource
from captioner.vision.pinning import pin_file_digest, require_path
from captioner.vision.proposers.base import Proposer, validate_box_count
from captioner.vision.region_file import RegionEntry, RegionFile, normalize_name

_BOX_FORMAT = "[x0, y0, x1, y1] in pixels, with x0 <= x1 and y0 <= y1"

log = logging.getLogger(__name__)


@register("regions", "file")
class FileProposer(Proposer):
    """Proposes each image's first `count` boxes in the JSON `file`. `digest` is set by `pin_options`."""

    region_file: "BoxFile"

    def __init__(self, file: str, count: int, digest: str | None = None) -> None:
        validate_box_count("regions.count", count)
        self.region_file, self.count, self.digest = BoxFile(Path(file), "regions.file"), count, digest

    @override
    def pin_options(self) -> dict[str, str]:
        return {"digest": pin_file_digest(self.region_file.path, self.digest, self.region_file.config_key)}

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        box_counts = [len(self.region_file.read_entry(name).boxes) for name in self.region_file.get_names()]
        if truncated_count := sum(count > self.count for count in box_counts):
            log.warning(
                "%d of the images in %s have more than %d boxes and are truncated. regions.count=%d keeps all.",
                truncated_count,
                self.region_file.path,
                self.count,
                max(box_counts),
            )

    @override
    def prepare(self, image: Image.Image, source: ImageSource) -> Tensor:
        (name,) = self.region_file.resolve_names([source])
        entry = self.region_file.read_entry(name)
        if entry.size != image.size and entry.size == image.size[::-1]:
            raise UserError(
                f"{self.region_file.path} swaps the width and height of {name}, whose upright size is "
                f"{image.width}x{image.height}. Measure its boxes after its EXIF rotation."
            )
        return self.region_file.normalize_boxes(name, entry, image.size, self.count)

    @override
    def propose(self, prepared: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(prepared))


class BoxFile(RegionFile):
    """A JSON file in one of three formats: `{NAME: [[x0, y0, x1, y1], ...]}`, COCO instances or COCO detections."""

    @override
    def get_names(self) -> Collection[str]:
        return self._entries

    @override
    def read_entry(self, name: str) -> RegionEntry:
        return self._entries[name]

    @cached_property
    def _entries(self) -> dict[str, RegionEntry]:
        content = read_json(require_path(self.path, self.config_key))
        problems: list[str] = []
        if isinstance(content, list):
            named_entries = [
                (image_id, RegionEntry(boxes)) for image_id, boxes in _parse_annotations(content, problems).items()
            ]
        elif not isinstance(content, dict):
            raise UserError(f"{self.path} holds no boxes. Map each image's name to a list of {_BOX_FORMAT}.")
        elif {"images", "annotations"} <= content.keys():
            named_entries = _parse_instances(content, problems)
        else:
            named_entries = _parse_mapping(content, problems)
        entries: dict[str, RegionEntry] = {}
        for name, entry in named_entries:
            if entries.setdefault(normalize_name(name), entry) is not entry:
                problems.append(f"{name} is listed twice")
        if problems:
            raise UserError(f"{self.path} has entries that cannot be read:\n{format_list(problems)}\nFix them.")
        if not any(entry.boxes.size for entry in entries.values()):
            raise UserError(f"{self.path} holds no boxes. Set regions.file to another file, or set regions=whole.")
        if all((entry.boxes <= 1).all() for entry in entries.values()):
            raise UserError(f"No coordinate in {self.path} is above 1. Boxes must be in pixels, not fractions.")
        return entries


def _parse_mapping(content: dict[str, Any], problems: list[str]) -> list[tuple[str, RegionEntry]]:
    """Return the named entries of `{NAME: boxes}`, and append a message to `problems` for each invalid one."""
    named_entries = []
    for name, boxes in content.items():
        if not isinstance(boxes, list):
            problems.append(f"{name} has {boxes!r:.60}, not a list of boxes")
        elif invalid := [box for box in boxes if not (_is_box(box) and box[0] <= box[2] and box[1] <= box[3])]:
            problems.append(f"{name} has {invalid[0]!r:.60} in its list of boxes, not {_BOX_FORMAT}")
        else:
            named_entries.append((name, RegionEntry(np.array(boxes, dtype=float).reshape(-1, 4))))
    return named_entries


def _parse_instances(content: dict[str, Any], problems: list[str]) -> list[tuple[str, RegionEntry]]:
    """Return the named entries of a COCO instances file, and append a message to `problems` for each error."""
    if not isinstance(content["images"], list) or not isinstance(content["annotations"], list):
        problems.append("'images' and 'annotations' are not both lists")
        return []
    boxes, named_entries, seen_ids = _parse_annotations(content["annotations"], problems), [], set()
    for index, record in enumerate(content["images"]):
        if not (isinstance(record, dict) and "id" in record and isinstance(record.get("file_name"), str)):
            problems.append(f"images[{index}] lacks an 'id' or a 'file_name'")
            continue
        image_id, size = _normalize_id(record["id"]), (record.get("width"), record.get("height"))
        if image_id in seen_ids:
            problems.append(f"images[{index}] repeats the id {image_id}")
        seen_ids.add(image_id)
        valid_size: Any = size if all(_is_number(side) and side for side in size) else None
        if valid_size is None and any(size):
            problems.append(f"images[{index}] has {size!r:.60} as its width and height, not two numbers")
        named_entries.append((record["file_name"], RegionEntry(boxes.get(image_id, np.empty((0, 4))), valid_size)))
    problems += [f"an annotation is for the unknown image {image_id}" for image_id in sorted(boxes.keys() - seen_ids)]
    return named_entries


def _parse_annotations(records: list[Any], problems: list[str]) -> dict[str, np.ndarray]:
    """Return the [n, 4] boxes of the COCO annotations `records` by image id, and append errors to `problems`.

    Boxes are in descending order of score, then of area. Crowd annotations are skipped, as they are not single objects.
    """
    rows_by_image = defaultdict(list)
    for index, record in enumerate(records):
        if not (isinstance(record, dict) and "image_id" in record and "bbox" in record):
            problems.append(f"annotation {index} lacks an 'image_id' or a 'bbox'")
        elif not _is_box(record["bbox"]) or min(record["bbox"][2:]) < 0:
            problems.append(f"annotation {index} has {record['bbox']!r:.60} as its 'bbox', not [x, y, width, height]")
        elif not _is_number(score := record.get("score", 0)):
            problems.append(f"annotation {index} has {score!r:.60} as its 'score', not a number")
        elif (crowd := record.get("iscrowd") or 0) not in (0, 1):
            problems.append(f"annotation {index} has {crowd!r:.60} as its 'iscrowd', not 0 or 1")
        elif not crowd:
            x, y, width, height = record["bbox"]
            sort_key = (-score, -width * height)
            rows_by_image[_normalize_id(record["image_id"])].append((*sort_key, x, y, x + width, y + height))
    return {image_id: np.array(sorted(rows), dtype=float)[:, 2:] for image_id, rows in rows_by_image.items()}


def _normalize_id(value: Any) -> str:
    """Return the image id `value` as a string. Detections that were stored in a float array have ids like 42.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_box(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(map(_is_number, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
