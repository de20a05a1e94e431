"""An export's files. They hold a checkpoint's plain content, without its private data and training state."""

import json
import math
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from captioner.checkpoints.export import privacy
from captioner.checkpoints.export.local_weights import LOCAL_WEIGHT_FILES, copy_detector, copy_text_tower
from captioner.checkpoints.export.model_card import render_model_card
from captioner.checkpoints.export.output_directory import reserve_output_directory
from captioner.checkpoints.frozen_weights import prepare_for_export
from captioner.checkpoints.pretrained_models import find_repository
from captioner.errors import UserError
from captioner.nn.pretrained import HubError, download_snapshot
from captioner.storage.digests import compute_bytes_digest, compute_digest, compute_file_digests
from captioner.storage.files import open_atomic, write_text
from captioner.storage.json_files import read_json, replace_non_finite, write_json
from captioner.text.vocabulary import Vocabulary

FORMAT = 2
CONFIG, WEIGHTS, VOCABULARY, TRAINED_ON = "config.json", "model.safetensors", "vocabulary.json", "trained_on.json"
MODEL_CARD = "README.md"
NESTED_DIRECTORY = "captioner"  # holds these files in an export whose top level is in the format of transformers
PARENT_MODEL = ".."  # the `vlm.name` of an export that holds the whole model
EXPORT_FILES = (CONFIG, WEIGHTS, VOCABULARY, TRAINED_ON, MODEL_CARD, *LOCAL_WEIGHT_FILES)

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?", re.ASCII)
# The options that name local files which inference reads. An export looks for those files in its own directory.
_LOCAL_FILE_OPTIONS = (
    ("config", "encoder", "name"),
    ("extractor", "regions", "weights"),
    ("extractor", "regions", "file"),
    ("extractor", "backbone", "file"),
)


def write_export(directory: Path, content: Mapping[str, Any], scores: Mapping[str, Any]) -> None:
    """Write the plain checkpoint `content` to `directory`. `scores` maps each evaluated split to its metrics.json.

    The config is written last, so an incomplete export cannot be loaded.
    """
    content = prepare_for_export(content)
    tensors, aliases = _collect_tensors(content)
    manifest = {
        "library_name": "captioner",
        "format_version": FORMAT,
        "checkpoint_format": content["format_version"],
        "config": _clamp_infinities(privacy.redact_config(content["config"])),
        "extractor": privacy.strip_directories(content["extractor"]),
        "widths": content["widths"],
        "global_step": content["global_step"],
        "frequency_images": content["frequencies"][2],
        "snapshot_steps": content["snapshots"] and content["snapshots"]["steps"],
        "same_weights": aliases,
        "scores": {split: privacy.redact_scores(metrics) for split, metrics in scores.items()},
    }
    with reserve_output_directory(directory, EXPORT_FILES):
        if encoder_options := copy_text_tower(content, directory):
            manifest["config"]["encoder"] |= encoder_options
        manifest["extractor"]["regions"] |= copy_detector(content, directory)
        with open_atomic(directory / WEIGHTS) as file:
            file.write(safetensors.torch.save(tensors))
        write_json(directory / VOCABULARY, privacy.redact_vocabulary(content["vocabulary"]))
        write_json(directory / TRAINED_ON, content["trained_on"].split())
        write_text(directory / MODEL_CARD, render_model_card(directory.absolute().name, manifest))
        names = [name for name in (WEIGHTS, VOCABULARY, TRAINED_ON, *LOCAL_WEIGHT_FILES) if (directory / name).exists()]
        manifest["checksums"] = {name: _compute_file_checksum(directory / name) for name in names}
        manifest = replace_non_finite(manifest)
        manifest["checksums"][CONFIG] = _compute_manifest_checksum(json.loads(json.dumps(manifest)))
        write_text(directory / CONFIG, json.dumps(manifest, indent=1, allow_nan=False) + "\n")


def read_export(path: Path) -> dict[str, Any]:
    """Return a checkpoint's plain content, given the `path` of an export's config.json. Checksums are verified."""
    manifest, directory = read_json(path), path.absolute().parent
    if not _is_manifest(manifest):
        raise UserError(f"{directory} is not a captioner export. Pass a directory that `captioner export` wrote.")
    try:
        if (version := manifest["format_version"]) > FORMAT:
            raise UserError(f"{directory} has format {version}; expected at most {FORMAT}. Upgrade captioner.")
        weight_bytes = (directory / WEIGHTS).read_bytes()
        if version != 1 or "checksums" in manifest:  # format 1 has none
            _verify_checksums(directory, manifest, weight_bytes)
        tensors: dict[str, Tensor] = safetensors.torch.load(weight_bytes)
        frequencies = [tensors.pop("frequencies/keys"), tensors.pop("frequencies/counts"), manifest["frequency_images"]]
        stacks = {name.partition("/")[2]: tensors.pop(name) for name in list(tensors) if name.startswith("snapshots/")}
        for section, group, key in _LOCAL_FILE_OPTIONS:
            options = manifest[section].get(group) or {}
            if options.get(key) and (key != "name" or (directory / options[key]).is_dir()):
                options[key] = str(directory / Path(options[key]).name)
        if (vlm := manifest["config"].get("vlm")) and vlm["name"] == PARENT_MODEL:
            vlm |= find_repository(directory.parent) or {"name": str(directory.parent)}
        return {
            **{key: manifest[key] for key in ("config", "extractor", "widths", "global_step")},
            "format_version": manifest["checkpoint_format"],
            "vocabulary": read_json(directory / VOCABULARY),
            "trained_on": "\n".join(read_json(directory / TRAINED_ON)),
            "text": {"counts": json.dumps({}), "hashes": ""},
            "frequencies": frequencies,
            "state_dict": tensors | {alias: tensors[name] for alias, name in manifest["same_weights"].items()},
            "snapshots": {"steps": manifest["snapshot_steps"], "weights": stacks} if stacks else None,
        }
    except (SafetensorError, FileNotFoundError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The export {directory} is damaged or incomplete ({error}). Copy it again.") from error


def download_export(run: Path) -> Path | None:
    """Download the export `owner/name` or `owner/name@revision`, and return its config.json.

    Returns None if `run` could be a local path: a typo in "runs/first" must not download another user's model.
    """
    match = _REPOSITORY.fullmatch(os.path.relpath(run))
    if match is None or Path(match[1]).parent.exists():
        return None
    try:
        directory = download_snapshot(match[1], match[2], latest=True)
    except HubError:  # an adapter has no config.json at its top level
        if config_path := _download_nested_export(match[1], match[2]):
            return config_path
        raise
    if _is_manifest(manifest := read_json(directory / CONFIG)):
        checksums = manifest.get("checksums")
        local_weights = [name for name in LOCAL_WEIGHT_FILES if isinstance(checksums, dict) and name in checksums]
        download_snapshot(match[1], directory.name, (WEIGHTS, VOCABULARY, TRAINED_ON, *local_weights))
        return directory / CONFIG
    return _download_nested_export(match[1], directory.name) or directory / CONFIG


def _download_nested_export(repository: str, revision: str | None) -> Path | None:
    """Download the export in the `NESTED_DIRECTORY` of `repository`. Return its config.json, or None if it has none."""
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(repository, f"{NESTED_DIRECTORY}/{CONFIG}", revision=revision))
    except Exception:  # the hub, its HTTP client and its Xet client share no narrower base class
        return None
    for name in (WEIGHTS, VOCABULARY, TRAINED_ON):
        with suppress(Exception):  # `read_export` reports a missing file
            hf_hub_download(repository, f"{NESTED_DIRECTORY}/{name}", revision=path.parent.parent.name)
    return path


def _is_manifest(value: Any) -> bool:
    return isinstance(value, dict) and value.get("library_name") == "captioner"


def _clamp_infinities(value: Any) -> Any:
    """Return a copy of the config `value` with the largest finite float, of the same sign, for each infinity.

    JSON has no infinity, and null would be invalid or have another meaning for most keys.
    """
    if isinstance(value, dict):
        return {key: _clamp_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_clamp_infinities(item) for item in value]
    return math.copysign(sys.float_info.max, value) if isinstance(value, float) and math.isinf(value) else value


def _collect_tensors(content: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors to store, and a map from each further name of a shared tensor to its stored name."""
    keys, counts, _ = content["frequencies"]
    keys, counts = privacy.select_unigrams(keys, counts, Vocabulary.from_serialized(content["vocabulary"]))
    tensors = {"frequencies/keys": keys, "frequencies/counts": counts}
    if snapshots := content["snapshots"]:
        tensors |= {f"snapshots/{name}": stack for name, stack in snapshots["weights"].items()}
    stored_names: dict[tuple[object, ...], str] = {}
    aliases = {}
    for name, tensor in content["state_dict"].items():
        stored_name = stored_names.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
        if stored_name == name:
            tensors[name] = tensor
        else:
            aliases[name] = stored_name
    return {name: tensor.contiguous() for name, tensor in privacy.clear_gibbs_chains(tensors).items()}, aliases


def _verify_checksums(directory: Path, manifest: Mapping[str, Any], weight_bytes: bytes) -> None:
    """Raise UserError unless each file has its checksum in `manifest`. `weight_bytes` is the weights file's content."""
    checksums = manifest["checksums"]
    if checksums[CONFIG] not in (None, _compute_manifest_checksum(manifest)):
        raise UserError(
            f"{directory / CONFIG} is damaged or edited: it does not match its checksum. Copy it again, or, to keep a "
            f'deliberate edit, set "{CONFIG}" to null under "checksums".'
        )
    for name in (WEIGHTS, VOCABULARY, TRAINED_ON, *(name for name in LOCAL_WEIGHT_FILES if name in checksums)):
        actual = compute_bytes_digest(weight_bytes) if name == WEIGHTS else _compute_file_checksum(directory / name)
        if actual != checksums[name]:
            raise UserError(f"{directory / name} is damaged: it does not match its checksum. Copy the export again.")


def _compute_file_checksum(path: Path) -> str:
    """Return the digest of a JSON file's value, which git's conversion of line endings keeps, or else of the bytes."""
    return compute_digest(read_json(path)) if path.suffix == ".json" else compute_file_digests([path])[0]


def _compute_manifest_checksum(manifest: Mapping[str, Any]) -> str:
    """Return the digest of `manifest` without the entry that stores this digest."""
    return compute_digest({**manifest, "checksums": {**manifest["checksums"], CONFIG: None}})
