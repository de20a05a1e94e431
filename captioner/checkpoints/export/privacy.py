"""Removes from a checkpoint's content what an export must not reveal: training examples, paths and account details."""

import math
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from captioner.metrics.ngrams import NgramTable
from captioner.text.vocabulary import Vocabulary

_PATH_PREFIX = re.compile(r"/|~\w*/|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\")
_DIRECTORY_IN_TEXT = re.compile(r"(?<![\w.:/])/(?:[^\s/]+/)+")
_GIBBS_CHAINS = re.compile(r"(.*[./])?(boltzmann_)?machine\.chains")
_SCORE_CONTEXT = ("data", "split", "split_source", "signature", "intervals", "decode", "rerank")


def select_unigrams(keys: Tensor, counts: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Return the n-gram hashes `keys` and document frequencies `counts` of single tokens only.

    Hashes of longer n-grams can be enumerated token by token and chained into captions. A minimum count would still
    reveal a caption that many images share. CIDEr-D gives all absent n-grams of one order the same weight.
    """
    unigram_keys = torch.from_numpy(NgramTable([vocabulary.list_scored_tokens()]).compute_hashes()[0])
    is_unigram = torch.isin(keys, unigram_keys)
    return keys[is_unigram], counts[is_unigram]


def clear_gibbs_chains(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with a Boltzmann machine's persistent chains zeroed, because they start at training examples."""
    return {
        name: torch.zeros_like(tensor) if _GIBBS_CHAINS.fullmatch(name) else tensor for name, tensor in tensors.items()
    }


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's `config` without paths, and without the sections that may name accounts or hold credentials."""
    redacted: dict[str, Any] = strip_directories(config) | {"run_dir": None, "logger": {"kind": "none"}}
    if config.get("vlm"):
        redacted["vlm"]["prompt"] = config["vlm"]["prompt"]  # it is text, even if it starts with a slash
    if "callbacks" in redacted:
        redacted["callbacks"] = {}
    # "???" makes `evaluate` ask for the location of the user's own copy of the data.
    for key, value in config["data"].items():
        if _is_path(value) and not key.endswith("_column"):
            redacted["data"][key] = None if key == "exclude" else "???"
    return redacted


def redact_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the finite numbers of a metrics.json and the fields that describe its protocol, without paths."""
    numbers = {name: value for name, value in metrics.items() if type(value) in (int, float) and math.isfinite(value)}
    context = strip_directories({name: metrics[name] for name in _SCORE_CONTEXT if name in metrics})
    return numbers | {
        name: _DIRECTORY_IN_TEXT.sub("", value) if isinstance(value, str) else value for name, value in context.items()
    }


def redact_vocabulary(vocabulary: Any) -> Any:
    """Return a plain `vocabulary` without the paths that a language model's config records."""
    if isinstance(vocabulary, dict) and "architecture" in vocabulary:
        return vocabulary | {"architecture": strip_directories(vocabulary["architecture"])}
    return vocabulary


def strip_directories(value: Any) -> Any:
    """Return a copy of the JSON-serializable `value` in which each path is reduced to its last component."""
    if isinstance(value, Mapping):
        return {key: strip_directories(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strip_directories(item) for item in value]
    return PureWindowsPath(value).name if _is_path(value) else value  # splits at both kinds of separator


def _is_path(value: object) -> bool:
    return isinstance(value, str) and _PATH_PREFIX.match(value) is not None
