"""Turns images and prompts into a model's inputs, with its own processor and chat template.

A sequence is a head, which ends with the last image token and depends only on the image; a tail, which depends only on
the prompt; and the caption. So an image's stored features serve every prompt.
"""

import json
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from captioner.errors import UserError
from captioner.nn.pretrained import silence_transformers, summarize_error
from captioner.text.vocabulary import CAPTION_PREFIX_KEY, SubwordVocabulary
from captioner.vlm.families import Family, get_family, supports_fast_path
from captioner.vlm.inputs import PIXELS_KEY, ImageInput
from captioner.vlm.resolution import configure_resolution
from captioner.vlm.source import ModelSource

MAX_PROMPT_LENGTH = 20_000  # characters
_MAX_ASPECT_RATIO = 100  # some processors reject a narrower image, or scale its shorter side up without a bound
_TOKEN_KEY_PREFIX = "token/"  # marks a layout's tensors that have an entry for each token
_PROBE_CAPTION = "Zebras graze"


class VlmProcessor:
    """The processor, tokenizer and chat template of the model at `source`. It loads no weights.

    `resolution` is a tile's side in pixels, or None for the model's own, and `tiles` is the most tiles on an image's
    longer side. `vocabulary` encodes a caption as the model's answer, and its END is the token that ends one.
    """

    def __init__(self, source: ModelSource, resolution: int | None = None, tiles: int = 1) -> None:
        from transformers import AutoConfig, AutoProcessor

        silence_transformers()
        self.source, self.resolution, self.tiles = source, resolution, tiles
        self._encode_prompt_cached = lru_cache(maxsize=2**16)(self._encode_prompt)
        try:
            self.config: Any = AutoConfig.from_pretrained(source.directory, trust_remote_code=False)
            self.processor: Any = AutoProcessor.from_pretrained(source.directory, trust_remote_code=False)
            self.tokenizer: Any = self.processor.tokenizer
            self.family = get_family(self.config) or Family()
            self.image_token_id: Any = getattr(self.config, "image_token_id", None)  # None if it has no placeholder
            configure_resolution(self.processor, self.config, resolution, tiles)
            self.default_prompt, self.supports_fast_path = self.family.default_prompt, supports_fast_path(self.config)
            self.blank_image = Image.new("RGB", (64, 64), "gray")
            self._blank_head = self._split_tokens(self._run_processor(self.blank_image, self.default_prompt))[0]
            self.vocabulary = self._build_vocabulary()
        except UserError:
            raise
        except Exception as error:  # each processor rejects its files or arguments with an exception of its own
            raise UserError(f"Cannot use the processor of vlm.name={source.name}: {summarize_error(error)}") from error

    def __deepcopy__(self, _: Any) -> "VlmProcessor":
        return self  # it is immutable, so the copies of a generator share it

    def process_image(self, image: Image.Image) -> ImageInput:
        """Return the pixel values of the RGB `image`, with the tokens up to its last placeholder."""
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            shorter_side = -(-max(image.size) // _MAX_ASPECT_RATIO)
            image = image.resize((max(image.width, shorter_side), max(image.height, shorter_side)))
        outputs = self._run_processor(image, self.default_prompt)
        head_length, token_shape = len(self._split_tokens(outputs)[0]), outputs["input_ids"].shape
        tensors = {}
        for key, tensor in outputs.items():
            if key != PIXELS_KEY and tensor.shape[:2] == token_shape and not key.startswith(("pixel", "image")):
                # The last entry is that of a text token, and stands for all that follow the head.
                tensors[_TOKEN_KEY_PREFIX + key] = torch.cat([tensor[:, :head_length], tensor[:, -1:]], dim=1)
            else:
                tensors[key] = tensor.bool() if key == "pixel_attention_mask" else tensor
        return ImageInput.from_pixels(tensors)

    def encode_prompt(self, prompt: str | None) -> Tensor:
        """Return the model's token ids [P] between the image and the caption, for `prompt` or else the default one.

        The spelling of a special token in `prompt` is ordinary text.
        """
        prompt = self.default_prompt if prompt is None else prompt
        if len(prompt) > MAX_PROMPT_LENGTH:
            raise UserError(f"A prompt must have at most {MAX_PROMPT_LENGTH} characters; got {len(prompt)}.")
        return torch.tensor(self._encode_prompt_cached(prompt.encode(errors="replace").decode()), dtype=torch.long)

    def build_model_inputs(self, image: ImageInput, prompt: Tensor, caption: Tensor | None = None) -> dict[str, Tensor]:
        """Return the model's arguments for a batch of one: `image`, the encoded `prompt`, and the ids `caption`."""
        caption = prompt[:0] if caption is None else caption
        arguments = {}
        for key, tensor in image.read_tensors().items():
            name = key.removeprefix(_TOKEN_KEY_PREFIX)
            if name == "input_ids":
                tensor = torch.cat([tensor[0, :-1], prompt, caption])[None]
            elif name != key:
                text = tensor[:, -1:].repeat_interleave(len(prompt) + len(caption), dim=1)
                if name == "token_type_ids":
                    text[:, len(prompt) :] = self.family.caption_token_type
                tensor = torch.cat([tensor[:, :-1], text], dim=1)
            arguments[name] = tensor
        return arguments

    def get_pixel_arguments(self, image: ImageInput) -> dict[str, Tensor]:
        """Return the tower's arguments for `image`: the processor's outputs that do not describe tokens."""
        return {key: tensor for key, tensor in image.read_tensors().items() if not key.startswith(_TOKEN_KEY_PREFIX)}

    def count_image_tokens(self, image: ImageInput) -> int:
        """Return the number of placeholder tokens of `image`."""
        return int((image.read_tensors()[f"{_TOKEN_KEY_PREFIX}input_ids"][:, :-1] == self.image_token_id).sum())

    def _render_chat(self, prompt: str, answer: str | None = None) -> str:
        messages: list[Any] = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        if answer is not None:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return self.processor.apply_chat_template(messages, add_generation_prompt=answer is None, tokenize=False)

    def _run_processor(self, image: Image.Image, prompt: str) -> dict[str, Tensor]:
        options = {}
        if self.processor.chat_template:
            text = self._render_chat(prompt)
            if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
                options["add_special_tokens"] = False
        else:
            text = self.family.prompt_template.format(prompt)
        outputs = self.processor(images=[image], text=[text], return_tensors="pt", **options)
        return {key: value for key, value in outputs.items() if key != "labels" and isinstance(value, Tensor)}

    def _split_tokens(self, outputs: dict[str, Tensor]) -> tuple[list[int], list[int]]:
        """Return the head and the tail of the token ids in a processor's `outputs`."""
        ids = outputs["input_ids"][0].tolist()
        if self.family.continues_prompt:
            ids = [self.config.get_text_config().bos_token_id, *ids[1:-1]]
        head_length = len(ids) - ids[::-1].index(self.image_token_id) if self.image_token_id in ids else 0
        return ids[:head_length], ids[head_length:]

    def _tokenize_tail(self, prompt: str) -> list[int]:
        head, tail = self._split_tokens(self._run_processor(self.blank_image, prompt))
        if head != self._blank_head:
            raise UserError(
                f"The chat template of vlm.name={self.source.name} puts the prompt before the image, so the prompt "
                f"must be its default, {self.default_prompt!r}; got {prompt!r}."
            )
        return tail

    def _encode_prompt(self, prompt: str) -> list[int]:
        task_tokens = getattr(self.processor, "tasks_answer_post_processing_type", {})  # Florence-2's
        spellings = (*task_tokens, *self._special_tokens.values())
        if prompt in task_tokens or not any(spelling.lower() in prompt.lower() for spelling in spellings):
            return self._tokenize_tail(prompt)
        # The processor would interpret such a spelling. So the prompt is tokenized separately, and spliced in where
        # the tails of two other prompts differ.
        first, second = self._tokenize_tail("a"), self._tokenize_tail("b")
        start, end_count = _count_common_tokens(first, second), _count_common_tokens(first[::-1], second[::-1])
        ids = self.vocabulary.tokenizer.encode(prompt, add_special_tokens=False).ids
        text_ids = [index for index in ids if index not in self._special_tokens]
        return [*first[:start], *text_ids, *first[len(first) - end_count :]]

    def _build_vocabulary(self) -> SubwordVocabulary:
        settings = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        placeholder_ids = {getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
        for token in settings["added_tokens"]:
            token["special"] |= token["id"] in placeholder_ids
        self._special_tokens = {token["id"]: token["content"] for token in settings["added_tokens"] if token["special"]}
        end_token_id = self.tokenizer.sep_token_id if self.family.continues_prompt else self.tokenizer.eos_token_id
        caption_prefix = ""
        if self.processor.chat_template:
            question, dialogue = self._render_chat("a"), self._render_chat("a", _PROBE_CAPTION)
            before, _, after = dialogue.partition(_PROBE_CAPTION)
            end_token_id = next(
                (index for index, token in self._special_tokens.items() if after.lstrip(" ").startswith(token)),
                end_token_id,
            )
            # Some tokenizers add the space after "Assistant:" by themselves.
            with_space, without_space = (self._tokenize_text(text + _PROBE_CAPTION) for text in (" ", ""))
            in_context = self._tokenize_text(before + _PROBE_CAPTION)[len(self._tokenize_text(question)) :]
            caption_prefix = " " if in_context == with_space != without_space else ""
        if end_token_id is None:
            raise UserError(f"The tokenizer of vlm.name={self.source.name} has no end token. Choose another model.")
        architecture = {"eos_token_id": end_token_id, CAPTION_PREFIX_KEY: caption_prefix}
        return SubwordVocabulary(json.dumps(settings, ensure_ascii=False), architecture, cased=True)

    def _tokenize_text(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


def _count_common_tokens(first: list[int], second: list[int]) -> int:
    """Return the index of the first position at which `first` and `second` differ."""
    return next(index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
