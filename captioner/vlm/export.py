"""Writes a fine-tuned model in transformers' own format, which loads without captioner."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from captioner.errors import UserError
from captioner.vlm.generator import VlmGenerator
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.tuning import TuningOptions, apply_tuning
from captioner.vlm.weights import load_model


def export_model(
    processor: VlmProcessor, tuning: TuningOptions, weights: Mapping[str, Tensor], output_directory: Path, merge: bool
) -> None:
    """Write the model of `processor` with the trained `weights`, a generator's state dict, into `output_directory`.

    With `merge`, or without LoRA, it writes all weights in single precision. Otherwise it writes a peft adapter that
    names the base model and its commit. The processor is written too, with the run's resolution and tiling.
    """
    source = processor.source
    model = load_model(source, torch.float32)
    adapter = apply_tuning(model, tuning)
    try:
        VlmGenerator(model, processor, tuning).load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The trained weights do not fit vlm.name={source.name} with {tuning}.") from error
    processor.processor.save_pretrained(output_directory)
    if adapter is not None and not merge:
        config = adapter.peft_config[adapter.active_adapter]
        config.base_model_name_or_path, config.revision = source.name, None if source.is_local else source.revision
        adapter.save_pretrained(output_directory, save_embedding_layers=False)
        (output_directory / "README.md").unlink(missing_ok=True)  # peft's blank model card names the cache directory
        return
    model = model if adapter is None else adapter.merge_and_unload()
    end_ids = model.generation_config.eos_token_id
    end_ids = [end_ids] if isinstance(end_ids, int) else end_ids or []
    if processor.vocabulary.eos_token_id not in end_ids:
        model.generation_config.eos_token_id = [processor.vocabulary.eos_token_id, *end_ids]
    model.save_pretrained(output_directory)
