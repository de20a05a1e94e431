"""The base class of the generators that wrap a transformers model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.text.vocabulary import END, PAD, SPECIAL_TOKENS, SubwordVocabulary
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.tuning import TuningOptions
from captioner.vlm.weights import is_tower_name

_MASKED_LOGIT = -1e4  # finite, with a probability that underflows to 0
_ID_OFFSET = len(SPECIAL_TOKENS)


class VlmGenerator(Generator):
    """The transformers `model` as a generator over `processor.vocabulary`, conditioned on `VlmInputs`.

    `tuning` must have been applied to `model`. The state dict holds only the trained weights.
    """

    reads_boxes = False
    reads_features = False  # True if the inputs hold the tower's output, and False if they hold pixel values
    is_capturable = False
    suppressed_ids: Tensor  # the model's ids of the special tokens, but for the end token and the unknown token

    def __init__(self, model: Any, processor: VlmProcessor, tuning: TuningOptions) -> None:
        super().__init__()
        self.model, self.processor, self.tuning = model, processor, tuning
        self.frozen_dtype = model.get_input_embeddings().weight.dtype
        self._trained_names = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        special_ids = {index - _ID_OFFSET for index in self.vocabulary.suppressed_ids if index >= _ID_OFFSET}
        self._unknown_ids = {processor.tokenizer.unk_token_id} & special_ids - {self.vocabulary.eos_token_id}
        suppressed_ids = sorted(special_ids - self._unknown_ids - {self.vocabulary.eos_token_id})
        self.register_buffer("suppressed_ids", torch.tensor(suppressed_ids, dtype=torch.long), persistent=False)
        self.register_state_dict_post_hook(_remove_frozen_weights)
        self.register_load_state_dict_pre_hook(_record_key_prefix)
        self.register_load_state_dict_post_hook(_ignore_frozen_weights)
        self.train()

    @property
    def vocabulary(self) -> SubwordVocabulary:
        """The vocabulary of the tokens and the logits."""
        return self.processor.vocabulary

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A frozen tower has no dropout, and batch statistics are never updated."""
        super().train(mode)
        for name, module in self.model.named_modules():
            if hasattr(module, "running_mean") or (is_tower_name(name) and not self.tuning.is_trained(name)):
                module.training = False
        return self

    def merge_adapter(self) -> None:
        """Add the LoRA weights to the frozen ones, which makes decoding faster. It cannot be trained afterwards."""
        if self.tuning.method != "lora":
            return
        from peft.tuners.lora import LoraLayer

        for name, module in list(self.model.named_modules()):
            if isinstance(module, LoraLayer):
                module.merge()
                self.model.set_submodule(name, module.get_base_layer())

    def list_layers(self) -> list[nn.Module]:
        """Return the transformer blocks that hold weights, which are the units that FSDP shards."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        layers = (module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer))
        return [layer for layer in layers if next(layer.parameters(), None) is not None]

    def get_word_vectors(self) -> Tensor:
        raise UserError("A vision-language model has subword tokens, not word vectors. Use a run of another kind.")

    def _autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which single-precision inputs and adapters can meet half-precision frozen weights."""
        if self.frozen_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.suppressed_ids.device.type, self.frozen_dtype)

    def _validate_length(self, token_count: int) -> None:
        """Raise `UserError` if the text model has no positions for a sequence of `token_count` tokens."""
        limit = getattr(self.processor.config.get_text_config(), "max_position_embeddings", None)
        if limit is not None and token_count > limit:
            raise UserError(
                f"vlm.name={self.processor.source.name} reads at most {limit} tokens, and an image, its prompt and its "
                f"caption have {token_count}. Shorten the prompt, or lower the resolution or the caption length limit."
            )

    def _to_model_ids(self, tokens: Tensor) -> Tensor:
        """Return the model's ids for `tokens` of `self.vocabulary`. END and padding become its end token."""
        return torch.where(tokens < _ID_OFFSET, self.vocabulary.eos_token_id, tokens - _ID_OFFSET)

    def _map_logits(self, model_logits: Tensor, is_decoding: bool) -> Tensor:
        """Return the model's logits [..., V'] as logits [..., V] over `self.vocabulary`.

        The probability of the tokens that a caption must not contain goes to PAD, which no search emits, so every other
        token keeps the model's own probability. The unknown token can be a target, so only decoding excludes it.
        """
        token_count, end_id = len(self.vocabulary) - _ID_OFFSET, self.vocabulary.eos_token_id
        logits = nn.functional.pad(
            model_logits, (_ID_OFFSET, max(0, token_count - model_logits.shape[-1])), value=_MASKED_LOGIT
        )
        device = logits.device
        columns = torch.cat(
            [
                self.suppressed_ids + _ID_OFFSET,
                torch.arange(len(self.vocabulary), logits.shape[-1], device=device),  # padding of the output layer
                *(torch.full((1,), index + _ID_OFFSET, device=device) for index in self._unknown_ids if is_decoding),
                torch.full((1,), end_id + _ID_OFFSET, device=device),
            ]
        )
        moved = logits[..., columns]
        logits.index_fill_(-1, columns, _MASKED_LOGIT)
        logits[..., END] = moved[..., -1]
        logits[..., PAD] = moved[..., :-1].float().logsumexp(-1).clamp(min=_MASKED_LOGIT)
        return logits[..., : len(self.vocabulary)]


def compute_positions(model: Any, arguments: dict[str, Tensor]) -> Tensor:
    """Return the positions [A, T] of the one sequence in `arguments`. A is 3 for multimodal rotary positions, or 1."""
    if hasattr(model.base_model, "get_rope_index"):
        keys = ("input_ids", "mm_token_type_ids", "image_grid_thw")
        return model.base_model.get_rope_index(**{key: arguments[key] for key in keys if key in arguments})[0][:, 0]
    return torch.arange(arguments["input_ids"].shape[1])[None]


def _is_frozen_key(generator: VlmGenerator, key: str, prefix: str) -> bool:
    return key.startswith(prefix) and key.removeprefix(prefix) not in generator._trained_names


def _remove_frozen_weights(generator: VlmGenerator, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if _is_frozen_key(generator, key, prefix)]:
        del state[key]


def _record_key_prefix(generator: Any, _: dict[str, Any], prefix: str, *__: Any) -> None:
    generator._key_prefix = prefix  # torch does not pass it to the hook that runs after loading


def _ignore_frozen_weights(generator: Any, incompatible_keys: Any) -> None:
    missing_keys = incompatible_keys.missing_keys
    missing_keys[:] = [key for key in missing_keys if not _is_frozen_key(generator, key, generator._key_prefix)]
