"""Copies the local pretrained networks that a model loads into its export.

A checkpoint may come from anyone, and may name any path. So a file is copied only if it has the digest that the
checkpoint recorded in training, or parses as the part of that network that it is supposed to be.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from captioner.checkpoints.export.privacy import strip_directories
from captioner.errors import UserError
from captioner.registry import build_component
from captioner.storage.digests import compute_file_digests
from captioner.storage.files import open_atomic
from captioner.storage.json_files import read_json, write_json

TOWER_DIRECTORY, DETECTOR_FILE = "text_tower", "detector.pt"
LOCAL_WEIGHT_FILES = (
    *(f"{TOWER_DIRECTORY}/{name}" for name in ("config.json", "model.safetensors", "tokenizer.json")),
    DETECTOR_FILE,
)
_TOWER_REVISION_BUFFER = "aligner.encoder.revision"


def copy_text_tower(content: Mapping[str, Any], output_directory: Path) -> dict[str, str]:
    """Copy the local text tower of the plain checkpoint `content`, and return the encoder options that change."""
    encoder, revision = content["config"].get("encoder") or {}, content["state_dict"].get(_TOWER_REVISION_BUFFER)
    if encoder.get("kind") != "pretrained" or revision is None:
        return {}
    source = Path(encoder["name"])
    if not (source / "config.json").is_file() and strip_directories(encoder["name"]) == encoder["name"]:
        return {}  # a hub repository
    from tokenizers import Tokenizer

    _check_digest(source / "model.safetensors", bytes(revision.tolist()).decode(errors="replace"), "encoder.name")
    config = read_json(source / "config.json")
    if not isinstance(config, dict) or config.get("model_type") != "siglip":
        raise UserError(f"encoder.name={source} must hold a SigLIP model, but its config.json describes none.")
    try:
        Tokenizer.from_file(str(source / "tokenizer.json"))
    except Exception as error:  # tokenizers raises no narrower class
        raise UserError(f"encoder.name={source} has no valid tokenizer.json. Restore the file.") from error
    write_json(output_directory / TOWER_DIRECTORY / "config.json", strip_directories(config))
    for name in ("model.safetensors", "tokenizer.json"):
        _copy_file(source / name, output_directory / TOWER_DIRECTORY / name)
    return {"name": TOWER_DIRECTORY}


def copy_detector(content: Mapping[str, Any], output_directory: Path) -> dict[str, str]:
    """Copy the local Faster R-CNN of the plain checkpoint `content`, and return the region options that change."""
    regions = {key: value for key, value in content["extractor"]["regions"].items() if key != "crop"}
    if regions["kind"] != "faster_rcnn" or not regions.get("weights"):
        return {}
    source, destination = Path(regions["weights"]), output_directory / DETECTOR_FILE
    _check_digest(source, regions.get("revision"), "regions.weights")
    build_component("regions", regions).load(torch.device("cpu"), torch.float32)  # refuses any other file
    detector_checkpoint = torch.load(source, map_location="cpu", weights_only=True)
    if "model" in detector_checkpoint:  # a training checkpoint, whose other entries the detector does not load
        with open_atomic(destination) as file:
            torch.save(detector_checkpoint["model"], file)
    else:
        _copy_file(source, destination)
    return {"weights": DETECTOR_FILE, "revision": compute_file_digests([destination])[0]}


def _check_digest(path: Path, expected_digest: str | None, config_key: str) -> None:
    """Raise UserError unless `path` is a regular file whose digest is `expected_digest`."""
    if not path.is_file() or compute_file_digests([path])[0] != expected_digest:
        raise UserError(
            f"{config_key} points to {path}, which is missing or is not the file that the model was trained with, "
            "so it cannot be exported. Restore that file."
        )


def _copy_file(source: Path, destination: Path) -> None:
    with source.open("rb") as source_file, open_atomic(destination) as destination_file:
        shutil.copyfileobj(source_file, destination_file)
