"""Recognizes captioner's result files by their structure, in a directory that has no manifest."""

from pathlib import Path
from typing import Any

from captioner.errors import UserError
from captioner.metrics.coco_files import PREDICTIONS, REFERENCES, UNCERTAINTY
from captioner.metrics.sweep import METRICS
from captioner.storage.json_files import read_json


def read_json_or_none(path: Path) -> Any:
    """Return the content of `path`, or None if it is missing or is not JSON."""
    try:
        return read_json(path) if path.is_file() else None
    except UserError:
        return None


def has_keys(value: Any, *keys: str) -> bool:
    """Return whether `value` is a JSON object with all of `keys`."""
    return isinstance(value, dict) and value.keys() >= set(keys)


def is_result_file(path: Path) -> bool:
    """Return whether `path` has the structure that `captioner evaluate` gives a file of that name."""
    content = read_json_or_none(path)
    if path.name == METRICS:
        return has_keys(content, "split_source", "left_out_as_trained_on", "checkpoint", "step")
    if path.name == REFERENCES:
        return (
            has_keys(content, "images", "annotations")
            and len(content) == 2
            and _is_record_list(content["images"], "id", "file_name", "path")
            and _is_record_list(content["annotations"], "id", "image_id", "caption")
        )
    if path.name == UNCERTAINTY:
        return isinstance(content, list) and bool(content) and has_keys(content[0], "image_id", "words", "model")
    if not _is_record_list(content, "image_id", "caption"):
        return False
    if path.name != PREDICTIONS:  # The name of a server file contains "captioner".
        return True
    # Every tool writes COCO results in this structure, so the references beside them must list the same images.
    references_path = path.with_name(REFERENCES)
    if not is_result_file(references_path):
        return False
    image_ids = [image["id"] for image in read_json(references_path)["images"]]
    return [record["image_id"] for record in content] in ([], image_ids)


def _is_record_list(value: Any, *keys: str) -> bool:
    """Return whether `value` is a list of objects that have exactly `keys`, in that order."""
    return isinstance(value, list) and all(isinstance(record, dict) and tuple(record) == keys for record in value)
