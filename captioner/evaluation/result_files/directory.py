"""Writes an evaluation directory.

metrics.json is the commit marker: it is deleted before any file that it describes changes, and is written last.
So a process that is killed at any point leaves either a consistent directory or one without metrics.json.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from captioner.data.corpus import Example, ImageId
from captioner.evaluation.result_files.manifest import EvaluationInputs, Manifest, load_manifest
from captioner.evaluation.result_files.recognition import is_result_file, read_json_or_none
from captioner.metrics.coco_files import PREDICTIONS, REFERENCES, UNCERTAINTY
from captioner.metrics.sweep import METRICS
from captioner.storage.files import open_atomic
from captioner.storage.json_files import encode_json
from captioner.storage.overwriting import check_output_path

_FILE_NAMES = (METRICS, UNCERTAINTY, PREDICTIONS, REFERENCES)  # In order of deletion.


def format_predictions(captions: Mapping[ImageId, str]) -> list[dict[str, Any]]:
    """Return `captions` as COCO results."""
    return [{"image_id": image_id, "caption": caption} for image_id, caption in captions.items()]


def format_references(examples: Sequence[Example]) -> dict[str, Any]:
    """Return `examples` as COCO caption annotations, with each image's absolute path."""
    pairs = [(example.id, caption) for example in examples for caption in example.captions]
    return {
        "images": [
            {"id": example.id, "file_name": example.path.name, "path": str(example.path.absolute())}
            for example in examples
        ],
        "annotations": [
            {"id": index, "image_id": image_id, "caption": caption} for index, (image_id, caption) in enumerate(pairs)
        ],
    }


class EvaluationDirectory:
    """The directory `path`. With `overwrite`, files that captioner did not write may be replaced."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.overwrite = path, overwrite

    def check_writable(self, names: Sequence[str]) -> None:
        """Raise UserError unless each file in `names` may be written."""
        for name in names:
            check_output_path(self.path / name, self._is_generated, self.overwrite, "overwrite=true to evaluate")

    def get_meteor(self, predictions: Any, references: Any) -> float | None:
        """Return the stored METEOR score, if it is of exactly these `predictions` and `references`."""
        if not all(self._is_generated(self.path / name) for name in (METRICS, PREDICTIONS, REFERENCES)):
            return None
        metrics, old_predictions, old_references = (
            read_json_or_none(self.path / name) for name in (METRICS, PREDICTIONS, REFERENCES)
        )
        is_unchanged = old_predictions == predictions and old_references["annotations"] == references["annotations"]
        return metrics.get("METEOR") if is_unchanged else None

    def save_predictions(self, inputs: EvaluationInputs, predictions: Any, references: Any) -> None:
        """Write `predictions` and `references`, after deleting the files of any different evaluation."""
        self.check_writable([METRICS, PREDICTIONS, REFERENCES])
        manifest = self._load_manifest()
        contents = {REFERENCES: references, PREDICTIONS: predictions}
        is_unchanged = (read_json_or_none(self.path / name) == content for name, content in contents.items())
        if manifest.inputs == inputs and all(is_unchanged):
            return
        for name in _FILE_NAMES:
            if name != UNCERTAINTY or self._is_generated(self.path / name):
                (self.path / name).unlink(missing_ok=True)
        manifest.inputs = inputs
        manifest.save(self.path)
        for name, content in contents.items():
            self.save_file(name, content)

    def save_file(self, name: str, content: Any) -> None:
        """Write `content` to the JSON file `name`, and record it in the manifest."""
        self.check_writable([name])
        manifest, path, encoded = self._load_manifest(), self.path / name, encode_json(content)
        # The manifest is written first and lists both versions, since either may remain after a crash.
        versions = [encoded, path.read_bytes()] if self._is_generated(path) else [encoded]
        manifest.file_digests[name] = sorted(set(map(_hash_bytes, versions)))
        manifest.save(self.path)
        with open_atomic(path) as file:
            file.write(encoded)

    def _load_manifest(self) -> Manifest:
        """Return the stored manifest, or else a new one that lists the files recognized by their structure."""
        if manifest := load_manifest(self.path):
            return manifest
        paths = [*(self.path / name for name in _FILE_NAMES), *self.path.glob("captions_*_captioner_results.json")]
        return Manifest(None, {path.name: [_hash_bytes(path.read_bytes())] for path in paths if is_result_file(path)})

    def _is_generated(self, path: Path) -> bool:
        """Return whether `path` holds content that captioner wrote."""
        if not path.is_file():
            return False
        return _hash_bytes(path.read_bytes()) in self._load_manifest().file_digests.get(path.name, ())


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
