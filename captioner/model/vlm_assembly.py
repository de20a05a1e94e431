"""Builds the `Model` of a config with a `vlm` section."""

import torch

from captioner.config.schema import TrainConfig
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.runtime.devices import get_fast_dtype
from captioner.vision.vlm_extractor import get_tuning_options, load_processor
from captioner.vlm.loading import load_generator


def build_vlm_model(config: TrainConfig, device: torch.device) -> Model:
    """Return the model of `config.vlm` on the CPU, with its pretrained weights and with newly initialized adapters.

    The frozen weights are in bf16 if `device`, on which the model will run, and `trainer.precision` both allow it.
    """
    vlm = config.vlm
    assert vlm is not None
    allows_bf16 = config.trainer.precision in ("auto", "bf16", "bf16-mixed")
    generator = load_generator(
        load_processor(vlm),
        get_tuning_options(vlm),
        dtype=get_fast_dtype(device) if allows_bf16 else torch.float32,
        activation_checkpointing=vlm.activation_checkpointing,
        fast_path=vlm.fast_path,
    )
    return Model(None, generator)


def pin_vlm_revision(config: TrainConfig, last_config: TrainConfig | None = None) -> TrainConfig:
    """Return `config` with a commit as `vlm.revision`: that of the resumed run's `last_config`, or the current one."""
    if config.vlm is None:
        return config
    vlm = config.vlm.inherit_revision(last_config.vlm if last_config else None)
    if vlm.kind == "none":
        raise UserError("vlm.kind=none has no weights to train. Set vlm=lora or vlm=full.")
    return config.replace(vlm=vlm.replace(revision=load_processor(vlm).source.revision))
