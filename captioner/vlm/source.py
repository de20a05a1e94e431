"""Resolves a vision-language model's name to a local directory and a fixed revision."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from captioner.errors import UserError
from captioner.nn.pretrained import HubError, download_snapshot
from captioner.storage.digests import compute_digest, compute_file_digests
from captioner.storage.json_files import read_json

_SETTINGS_SUFFIXES = (".json", ".jinja", ".txt", ".model")
# In order of preference. transformers reads the second format with `weights_only`, which runs no code.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class ModelSource(NamedTuple):
    """The files of a pretrained model."""

    name: str  # a hub repository, or an absolute directory
    revision: str  # the repository's commit, or the digest of the directory's files
    directory: Path

    @property
    def is_local(self) -> bool:
        """Whether `name` is a directory."""
        return Path(self.name).is_absolute()


def is_vlm_config(config: Any) -> bool:
    """Return whether the parsed config.json `config` describes an image-text-to-text model that transformers has."""
    if not isinstance(config, Mapping) or not isinstance(config.get("model_type"), str):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return config["model_type"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def resolve_source(name: str, revision: str | None = None) -> ModelSource:
    """Return the files of the model `name`, a directory or a hub repository, at `revision`. No code is downloaded.

    Raise `UserError` if it is not an image-text-to-text model, or if a directory's files do not match `revision`.
    """
    directory = Path(name).expanduser()
    if (directory / "config.json").is_file():
        return _resolve_directory(directory.resolve(), revision)
    if directory.is_absolute() or name.startswith("."):
        raise UserError(f"vlm.name must be a hub repository or a directory with a config.json; got {name}.")
    directory = download_snapshot(name, revision)
    _validate_config(name, directory)
    if not _is_complete(directory):
        download_snapshot(name, directory.name, _list_repository_files(name, directory.name))
    return ModelSource(name, directory.name, directory)


def _resolve_directory(directory: Path, revision: str | None) -> ModelSource:
    _validate_config(str(directory), directory)
    names = _select_files(str(directory), sorted(path.name for path in directory.iterdir() if path.is_file()))
    digest = compute_digest(dict(zip(names, compute_file_digests([directory / name for name in names]), strict=True)))
    if revision not in (None, digest):
        raise UserError(
            f"The model in {directory} has changed: the digest of its files is {digest}, and vlm.revision is "
            f"{revision}. Restore the files that the run was trained with."
        )
    return ModelSource(str(directory), digest, directory)


def _validate_config(name: str, directory: Path) -> None:
    config = read_json(directory / "config.json")
    if not is_vlm_config(config):
        model_type = config.get("model_type") if isinstance(config, dict) else None
        raise UserError(
            f"vlm.name={name} has model_type {model_type!r}, which is not an image-text-to-text architecture of "
            "transformers. A repository's own code is never run. Choose another model, or upgrade transformers."
        )
    sections = [config, *(section for section in config.values() if isinstance(section, dict))]
    if any(section.get("quantization_config") for section in sections):  # some quantizers download and run kernels
        raise UserError(f"vlm.name={name} has a quantization_config. Choose the unquantized model.")


def _select_files(name: str, file_names: list[str]) -> tuple[str, ...]:
    """Return the top-level settings files among `file_names`, and then the weight files of one format."""
    top_level = [file_name for file_name in file_names if "/" not in file_name]
    for weight_file in map(Path, _WEIGHT_FILES):
        pattern = f"{weight_file.stem}*{weight_file.suffix}"
        if weights := [file_name for file_name in top_level if Path(file_name).match(pattern)]:
            return (*(file_name for file_name in top_level if file_name.endswith(_SETTINGS_SUFFIXES)), *weights)
    raise UserError(f"vlm.name={name} has no weights: expected {' or '.join(_WEIGHT_FILES)}, or their shards.")


def _is_complete(directory: Path) -> bool:
    """Return whether the snapshot `directory` has a tokenizer, a processor, and the weights, which download last."""

    def has_weights(file_name: str) -> bool:
        index_path = directory / f"{file_name}.index.json"
        shards = read_json(index_path)["weight_map"].values() if index_path.is_file() else [file_name]
        return all((directory / shard).is_file() for shard in set(shards))

    has_processor = (directory / "tokenizer_config.json").is_file() and any(directory.glob("*processor_config.json"))
    return has_processor and any(map(has_weights, _WEIGHT_FILES))


def _list_repository_files(name: str, commit: str) -> tuple[str, ...]:
    from huggingface_hub import list_repo_files

    try:
        file_names = list_repo_files(name, revision=commit)
    except Exception as error:  # the hub and its HTTP client share no narrower base class
        raise HubError(
            f"Cannot list the files of the model '{name}' on the Hugging Face hub ({type(error).__name__}), and the "
            "cached copy is incomplete. Check the network connection."
        ) from error
    return _select_files(name, file_names)
