"""Loads a vision-language model's pretrained weights, and tells its tower from its text model."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from captioner.errors import UserError
from captioner.nn.pretrained import load_transformer, summarize_error
from captioner.vlm.source import ModelSource

# The tower is everything between the pixels and the text model's input, so it includes the connector.
_TOWER_NAME = re.compile(
    r"(^|\.)\w*(vision|visual|image|img_|connector|projector|qformer|query_tokens|language_projection)"
)


def is_tower_name(name: str) -> bool:
    """Return whether the module or parameter `name` belongs to the vision tower."""
    return _TOWER_NAME.search(name) is not None


def load_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """Return the transformers model at `source` on the CPU, frozen, with weights in `dtype`."""
    use_safetensors = any(source.directory.glob("model*.safetensors"))
    try:
        model = load_transformer(
            "AutoModelForImageTextToText", source.directory, use_safetensors=use_safetensors, dtype=dtype
        )
    except UserError:
        raise
    except Exception as error:  # safetensors, pickle and transformers share no narrower base class
        raise UserError(f"Cannot load the weights of vlm.name={source.name}: {summarize_error(error)}") from error
    return model.requires_grad_(False)


def remove_parameters(model: nn.Module, is_removed: Callable[[str], bool]) -> None:
    """Free the parameters of `model` whose names `is_removed` accepts. Their modules can no longer be called."""
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        if is_removed(name):
            module_name, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module_name), attribute, None)
