"""Presents a pretrained vision-language model, which captioner has not trained, as a checkpoint's content."""

from pathlib import Path
from typing import Any

import torch

from captioner.config.composition import compose
from captioner.storage.json_files import read_json
from captioner.vision.vlm_extractor import VlmExtractor
from captioner.vlm.source import is_vlm_config

_MAX_LENGTH = 256  # tokens; there are no training captions to derive it from
_CACHE_PREFIX = "models--"


def is_pretrained_model(path: Path) -> bool:
    """Return whether `path` is the config.json of an image-text-to-text model in the format of transformers."""
    return path.name == "config.json" and isinstance(config := read_json(path), dict) and is_vlm_config(config)


def find_repository(directory: Path) -> dict[str, str] | None:
    """Return the `vlm.name` and `vlm.revision` of `directory` if it is a snapshot in the hub's cache.

    Such a directory holds only the files downloaded so far, so it cannot serve as a local model.
    """
    if directory.parent.name == "snapshots" and (cache_name := directory.parent.parent.name).startswith(_CACHE_PREFIX):
        return {"name": cache_name.removeprefix(_CACHE_PREFIX).replace("--", "/"), "revision": directory.name}
    return None


def read_pretrained_model(path: Path, format_version: int) -> dict[str, Any]:
    """Return the plain content of a checkpoint without trained weights, for the model whose config.json is `path`."""
    config = compose("train", ["experiment=vlm", "decode=greedy", f"decode.max_length={_MAX_LENGTH}", "rerank=none"])
    assert config.vlm is not None
    directory = path.absolute().parent
    location = find_repository(directory) or {"name": str(directory)}
    vlm = config.vlm.replace(kind="none", resolution=None, **location)
    extractor = VlmExtractor(vlm, torch.device("cpu"))
    return {
        "format_version": format_version,
        "config": config.replace(vlm=vlm.replace(revision=extractor.processor.source.revision)).to_dict(),
        "vocabulary": extractor.processor.vocabulary.to_serialized(),
        "extractor": extractor.description,
        "widths": extractor.widths,
        "state_dict": {"mean_features": torch.zeros(0)},
        "trained_on": "",
        "text": {"counts": "{}", "hashes": ""},
        # No n-gram occurs in either of two images, so consensus reranking weights all of them equally.
        "frequencies": [torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.int32), 2],
    }
