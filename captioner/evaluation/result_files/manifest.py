"""The manifest of an evaluation directory: the inputs of the evaluation, and the files that it wrote."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from captioner.errors import UserError
from captioner.storage.json_files import read_json, write_json

MANIFEST = ".captioner-evaluation.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvaluationInputs:
    """What an evaluation's scores depend on.

    Attributes:
        checkpoints: The [path, digest] of each model. A relative path starts at the evaluation directory.
        data: The `data` config.
        split: The name of the split.
        split_digest: The digest of the split's ids, images and references.
        is_default_directory: True if captioner chose the directory, which then stands for the run's current state.
    """

    checkpoints: list[list[str]]
    data: dict[str, Any]
    split: str
    split_digest: str
    is_default_directory: bool


@dataclass
class Manifest:
    """`file_digests` lists, by file name, the contents that captioner wrote and may therefore replace."""

    inputs: EvaluationInputs | None = None
    file_digests: dict[str, list[str]] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        write_json(directory / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(self)})


def load_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of `directory`, or None if it has none."""
    path = directory / MANIFEST
    if not path.is_file():
        return None
    content = read_json(path)
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format {content['format_version']}; expected {FORMAT_VERSION}. Upgrade captioner."
            )
        return Manifest(content["inputs"] and EvaluationInputs(**content["inputs"]), dict(content["file_digests"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a valid evaluation manifest. Delete it and evaluate again.") from error
