"""SigLIP's frozen text tower as a sentence encoder."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from captioner.alignment.text_store import TextStore
from captioner.errors import UserError
from captioner.nn.dropout import Dropout
from captioner.nn.pretrained import freeze_network, get_batch_size, load_transformer, resolve_model_directory
from captioner.packing import Packing
from captioner.registry import register
from captioner.runtime.devices import get_fast_dtype, inference_context
from captioner.storage.digests import compute_file_digests
from captioner.storage.json_files import read_json

CaptionWords = Sequence[Sequence[str]]

_MIN_SENTENCES_PER_SHARD = 16  # fewer new sentences are a user's queries, and are not stored


@register("encoder", "pretrained")
class TextTower(nn.Module):
    """s_t = (g + A(g) + B(h_t)) / T, for the tower's sentence vector g and its hidden state h_t at word t.

    `name` is a SigLIP repository or directory. Only the adapters A and B are trained, and each has `hidden` units.
    Their outputs start near 0, so with `projection=residual` training starts from the zero-shot model. The tower
    tokenizes the words itself, so it has no unknown words and ignores `embedding`.
    """

    revision: Tensor  # of the tower's weights, as UTF-8 bytes, so that a checkpoint pins the tower it was trained with

    def __init__(self, embedding: nn.Embedding, width: int, name: str, hidden: int, dropout: float) -> None:
        super().__init__()
        self.tower = _FrozenTower(name, None)
        self.register_buffer("revision", torch.tensor(list(self.tower.revision.encode()), dtype=torch.uint8))
        self.register_load_state_dict_post_hook(_restore_tower_revision)
        if width != self.tower.width:
            raise UserError(f"model.width must be {self.tower.width}, the width of the text tower {name}; got {width}.")
        self.sentence_adapter, self.word_adapter = (
            nn.Sequential(
                nn.LayerNorm(width, elementwise_affine=False),
                Dropout(dropout),
                nn.Linear(width, hidden),
                nn.GELU(),
                nn.Linear(hidden, width, bias=False),
            )
            for _ in range(2)
        )
        for adapter in (self.sentence_adapter, self.word_adapter):
            adapter.get_parameter("4.weight").data *= 0.01

    def forward(self, caption_words: CaptionWords, packing: Packing) -> Tensor:
        """Return the word vectors [M, D] of `caption_words`, in the order of `packing`."""
        device = packing.caption.device
        with torch.autocast("cpu", enabled=False):  # CPU autocast cannot concatenate float16 tensors
            caption_rows = self.tower.encode_captions([words or [""] for words in caption_words], device)
            rows = torch.cat(caption_rows).to(device)
        offsets = torch.tensor([0, *accumulate(map(len, caption_rows))][:-1], device=device)
        sentence_vectors = rows[offsets].float()
        word_states = rows[offsets[packing.caption] + 1 + packing.step].float()
        sentence_terms = (sentence_vectors + self.sentence_adapter(sentence_vectors)) / packing.lengths[:, None]
        return (
            sentence_terms.index_select(0, packing.caption)
            + self.word_adapter(word_states) / packing.lengths[packing.caption, None]
        )


def _restore_tower_revision(encoder: TextTower, _incompatible_keys: object) -> None:
    if (revision := bytes(encoder.revision.tolist()).decode()) != encoder.tower.revision:
        encoder.tower = _FrozenTower(encoder.tower.name, revision)


class _FrozenTower:
    """The pretrained network, which is loaded only when a sentence is missing from the `TextStore`.

    It is not an `nn.Module`, so its weights are excluded from checkpoints. Deep copies share it.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        directory = resolve_model_directory(name, revision)
        is_local = directory == Path(name)
        self.name = name
        self.revision = compute_file_digests([directory / "model.safetensors"])[0] if is_local else directory.name
        if is_local and revision not in (None, self.revision):
            raise UserError(f"The text tower in {name} has changed since this run was trained. Restore its weights.")
        model_config = read_json(directory / "config.json")
        if (model_type := model_config.get("model_type")) != "siglip":
            raise UserError(
                f"encoder.name={name} is not a SigLIP model: its model_type is {model_type!r}. "
                "Set encoder.name to the SigLIP backbone's name."
            )
        self.width: int = model_config["text_config"].get("hidden_size", 768)  # config.json omits default values
        self._stores: dict[str, TextStore] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def encode_captions(self, caption_words: CaptionWords, device: torch.device) -> list[Tensor]:
        """Return float16 rows [1 + words, D] for each caption: the sentence vector, then each word's hidden state."""
        dtype = get_fast_dtype(device)
        key = {"name": self.name, "revision": self.revision, "device": device.type, "dtype": str(dtype)}
        store = self._stores.setdefault(device.type, TextStore(key))
        sentences = [" ".join(words) for words in caption_words]
        if any(sentence not in store for sentence in sentences):
            store.refresh()
        missing = [sentence for sentence in dict.fromkeys(sentences) if sentence not in store]
        new_rows = [
            rows for batch in batched(missing, get_batch_size(device)) for rows in self._encode_batch(batch, device)
        ]
        if len(missing) >= _MIN_SENTENCES_PER_SHARD:
            store.add_sentences(missing, new_rows)
        computed = dict(zip(missing, new_rows, strict=True))
        return [computed[sentence] if sentence in computed else store[sentence] for sentence in sentences]

    def _encode_batch(self, sentences: Sequence[str], device: torch.device) -> list[Tensor]:
        # The batch is padded to a fixed size, so that a sentence's outputs do not depend on the other sentences.
        encodings = self._tokenizer.encode_batch([*sentences, *[""] * (get_batch_size(device) - len(sentences))])
        pooled, hidden = self._run_network(torch.tensor([encoding.ids for encoding in encodings], device=device))
        return [
            torch.cat([sentence_vector[None], _average_word_states(sentence, encoding, states)]).half()
            for sentence, encoding, sentence_vector, states in zip(
                sentences, encodings, pooled.cpu(), hidden.cpu(), strict=False
            )
        ]

    def _run_network(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        device, dtype = token_ids.device, get_fast_dtype(token_ids.device)
        with inference_context(device, dtype):
            output = freeze_network(self._network, device, dtype)(input_ids=token_ids)
        return output.pooler_output.float(), output.last_hidden_state.float()

    @cached_property
    def _directory(self) -> Path:
        return resolve_model_directory(self.name, self.revision, ("model.safetensors", "tokenizer.json"))

    @cached_property
    def _network(self) -> Any:
        with torch.random.fork_rng(devices=[]):  # loading during a training step must not change its dropout masks
            return load_transformer("SiglipTextModel", self._directory)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self._directory / "tokenizer.json"))
        # SigLIP was trained without an attention mask, so every sentence must be padded to the maximum length.
        max_length = self._network.config.max_position_embeddings
        tokenizer.enable_padding(**{**(tokenizer.padding or {}), "length": max_length})
        tokenizer.enable_truncation(max_length)
        tokenizer.encode_special_tokens = True  # a special token's text in a caption is ordinary text
        return tokenizer


def _average_word_states(sentence: str, encoding: Any, token_states: Tensor) -> Tensor:
    """Return the mean of `token_states` [T, D] over each word's tokens [words, D]. Truncated words have zeros."""
    word_offsets = [0, *accumulate(len(word) + 1 for word in sentence.split(" "))][:-1]
    token_indices = [index for index, is_special in enumerate(encoding.special_tokens_mask) if not is_special]
    word_indices = torch.tensor(
        [bisect_right(word_offsets, encoding.offsets[index][1] - 1) - 1 for index in token_indices]
    ).long()
    token_counts = word_indices.bincount(minlength=len(word_offsets)).clamp(min=1)
    sums = token_states.new_zeros(len(word_offsets), token_states.shape[1])
    return sums.index_add(0, word_indices, token_states[token_indices]) / token_counts[:, None]
