"""Builds the generator of a pretrained vision-language model."""

import torch

from captioner.errors import UserError
from captioner.vlm.families import get_family
from captioner.vlm.fast_path import SharedPrefixGenerator
from captioner.vlm.generator import VlmGenerator
from captioner.vlm.plain_path import PlainGenerator
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.tuning import TuningOptions, apply_tuning, validate_tuning
from captioner.vlm.weights import load_model


def reads_features(processor: VlmProcessor, tuning: TuningOptions, fast_path: bool = True) -> bool:
    """Return whether the generator that these arguments load reads the tower's output, rather than pixel values."""
    return fast_path and processor.supports_fast_path and not tuning.train_vision


def load_generator(
    processor: VlmProcessor,
    tuning: TuningOptions,
    *,
    dtype: torch.dtype = torch.float32,
    activation_checkpointing: bool = False,
    fast_path: bool = True,
) -> VlmGenerator:
    """Return the generator of the model of `processor`, on the CPU, with its pretrained weights.

    `tuning` selects the trained weights, which are in single precision; LoRA's are drawn from torch's global random
    generator. `dtype` is that of the frozen weights, except in full fine-tuning. `activation_checkpointing` recomputes
    each layer in the backward pass. The plain path is taken if `fast_path` is False or does not fit the architecture.
    """
    validate_tuning(tuning)
    model = load_model(processor.source, torch.float32 if tuning.method == "full" else dtype)
    apply_tuning(model, tuning)
    if dtype != torch.float32:
        for module in model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):  # autocast would undo peft's cast to single precision
                module.cast_input_dtype_enabled = False
    if activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"vlm.name={processor.source.name} does not support vlm.activation_checkpointing=true.")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # only reentrant checkpointing needs them
    if fast_path and processor.supports_fast_path:
        return SharedPrefixGenerator(model, processor, tuning)
    generator = PlainGenerator(model, processor, tuning)
    if get_family(processor.config) is None:
        generator.probe_architecture()
    return generator
