"""Selects the weights that a run trains: low-rank adapters (Hu et al., 2022), or the model's own."""

from typing import Any, NamedTuple

from torch import nn

from captioner.errors import UserError
from captioner.vlm.weights import is_tower_name

METHODS = ("lora", "full", "none")


class TuningOptions(NamedTuple):
    """What is trained. `method` applies to the text model and, with `train_vision`, to the tower too."""

    method: str = "lora"
    lora_rank: int = 16
    lora_alpha: float = 32.0  # an adapter's output is scaled by lora_alpha / lora_rank
    lora_dropout: float = 0.0
    train_vision: bool = False

    def is_trained(self, name: str) -> bool:
        """Return whether the module or parameter `name` is in a component that is trained."""
        return self.method != "none" and "audio" not in name and (self.train_vision or not is_tower_name(name))


def validate_tuning(tuning: TuningOptions) -> None:
    """Raise `UserError` if a value of `tuning` is out of range."""
    if tuning.method not in METHODS:
        raise UserError(f"The tuning method must be one of {', '.join(METHODS)}; got {tuning.method!r}.")
    if tuning.method == "lora" and not (
        tuning.lora_rank >= 1 and tuning.lora_alpha > 0 and 0 <= tuning.lora_dropout < 1
    ):
        raise UserError(
            "LoRA needs a rank of 1 or more, an alpha above 0 and a dropout in [0, 1); "
            f"got {tuning.lora_rank}, {tuning.lora_alpha} and {tuning.lora_dropout}."
        )


def apply_tuning(model: Any, tuning: TuningOptions) -> Any:
    """Make the weights that `tuning` selects trainable, in place. Return peft's wrapper of `model`, or None.

    With LoRA, every linear layer except the output layer gets an adapter, in single precision.
    """
    if tuning.method != "lora":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(tuning.is_trained(name))
        return None
    from peft import LoraConfig, get_peft_model

    vocabulary_size = model.get_input_embeddings().num_embeddings
    target_names = [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and tuning.is_trained(name)
        and module is not model.get_output_embeddings()
        and module.out_features != vocabulary_size
    ]
    config = LoraConfig(
        r=tuning.lora_rank,
        lora_alpha=tuning.lora_alpha,
        lora_dropout=tuning.lora_dropout,
        target_modules=target_names,
    )
    return get_peft_model(model, config)
