"""A pretrained causal language model conditioned on the image by a prefix, after ClipCap (Mokady et al., 2021)."""

import inspect
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.generators.base import Generator, State, previous_tokens
from captioner.generators.layers import RegionMemory
from captioner.generators.rows import ImageRows
from captioner.nn.pretrained import get_kernel_options, load_transformer, resolve_model_directory
from captioner.projections.linear import RegionProjection
from captioner.registry import register
from captioner.storage.digests import compute_file_digests
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import END, OUTPUT_HEAD_KEY, SPECIAL_TOKENS, SubwordVocabulary, Vocabulary

# Added to the config of a frozen language model: the `name` and `revision` of the weights, which checkpoints omit.
BASE_MODEL_KEY = "captioner_base_model"

_WEIGHTS_FILE = "model.safetensors"
_MASKED_LOGIT = -1e4  # a finite logit or attention score whose probability underflows to 0
# Architectures that take their positions from `position_ids` and their attention pattern from a 4-D mask alone.
_PACKABLE_MODEL_TYPES = frozenset({"gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "granite", "cohere"})
_PROBE_TOLERANCE = 1e-3  # relative to the largest logit


@register("generator", "pretrained_lm")
class PretrainedLM(Generator):
    """The language model `name`, whose first inputs are `prefix` vectors from learned queries over the regions.

    The model keeps its own tokenizer and word vectors. Its end-of-text token starts and ends a caption. With `frozen`,
    only the layers that compute the prefix are trained. The logits are those of the model's own `forward`, so they
    include its logit scaling or soft-capping.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        name: str,
        prefix: int,
        frozen: bool,
        dropout: float,
    ) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        if not isinstance(vocabulary, SubwordVocabulary):
            raise UserError(
                "generator=pretrained_lm needs its own tokenizer, and cannot init_from another kind of generator; "
                "got a word vocabulary."
            )
        if prefix < 1:
            raise UserError(f"generator.prefix must be 1 or more; got {prefix}.")
        self.name, self.vocabulary = name, vocabulary
        # The architecture is stored in the checkpoint with the tokenizer, so loading a run needs no download.
        architecture = _remove_code_settings(vocabulary.architecture)
        self.uses_output_head = bool(architecture.pop(OUTPUT_HEAD_KEY, False))
        self.base_model = architecture.pop(BASE_MODEL_KEY, None)
        try:
            model_config = AutoConfig.for_model(**architecture)
            self.language_model: Any = AutoModelForCausalLM.from_config(
                model_config, trust_remote_code=False, dtype=torch.float32, **get_kernel_options(model_config)
            )
        except (TypeError, ValueError) as error:
            raise UserError(
                f"generator.name={name} has model_type {architecture.get('model_type')!r}, which transformers cannot "
                f"build as a causal language model: {str(error).partition(chr(10))[0][:200]}"
            ) from error
        has_window = getattr(model_config, "sliding_window", None) is not None
        self.packs_captions = model_config.model_type in _PACKABLE_MODEL_TYPES and not has_window
        self.max_length = self.compute_max_length(vocabulary, prefix)
        self.language_model.requires_grad_(not frozen)
        width = self.language_model.get_input_embeddings().embedding_dim
        self.memory = RegionMemory(projection, dropout)
        self.prefix_queries = nn.Parameter(torch.randn(prefix, projection.width) * 0.1)
        self.prefix_projection = nn.Linear(2 * projection.width, width)
        self.prefix_bias = nn.Parameter(torch.zeros(prefix, width))

    @staticmethod
    def load_vocabulary(name: str, **_: Any) -> SubwordVocabulary:
        """Return the vocabulary of the model `name`. The generator's other options are ignored."""
        return SubwordVocabulary.from_pretrained(resolve_model_directory(name, None, ("tokenizer.json",)))

    @staticmethod
    def compute_max_length(vocabulary: Vocabulary, prefix: int, **_: Any) -> int | None:
        """Return the most caption tokens that fit after `prefix` vectors and the start token, or None if unlimited."""
        architecture = vocabulary.architecture if isinstance(vocabulary, SubwordVocabulary) else {}
        counts = (architecture.get(key) for key in ("max_position_embeddings", "n_positions", "max_seq_len"))
        position_count = next((count for count in counts if type(count) is int and count > 0), None)
        # A prefix of the wrong type is reported when the generator is built.
        return None if position_count is None or type(prefix) is not int else position_count - prefix - 1

    @torch.no_grad()
    def validate_architecture(self) -> None:
        """Raise `UserError` unless decoding with a key-value cache gives the logits of one pass over the sequence.

        Recurrent, state-space and bidirectional models fail this. The generator is left in eval mode.
        """
        self.eval()
        tokens = torch.arange(len(self.vocabulary), device=self.prefix_bias.device)[len(SPECIAL_TOKENS) :][:4]
        inputs = self._embed_tokens(tokens)[None]
        message = (
            f"generator.name={self.name} has model_type {self.language_model.config.model_type!r}, "
            "which is not a causal transformer with a key-value cache. Choose one that is, such as GPT-2, Llama, Qwen "
            "or Gemma."
        )
        try:
            expected = self._compute_logits(lambda hidden: hidden[:, -2:], inputs_embeds=inputs, use_cache=False)
            first_logits, state = self._run_with_cache(inputs[:, None, :-1], State({}, {}))
            actual = torch.cat([first_logits, self._run_with_cache(inputs[:, None, -1:], state)[0]], dim=1)
        except Exception as error:  # each architecture rejects an unsuitable cache with an exception of its own
            raise UserError(message) from error
        if not state.per_beam or (actual - expected).abs().max() > _PROBE_TOLERANCE * expected.abs().max():
            raise UserError(message)

    def initialize_parameters(self, token_counts: Tensor) -> None:
        """Load the pretrained weights of the language model."""
        is_pinned = self.base_model is not None and self.base_model["name"] == self.name
        revision = self.base_model["revision"] if is_pinned else None
        self.language_model.load_state_dict(load_base_weights(self.name, revision))

    def start(self, regions: Regions) -> State:
        return self._run_with_cache(self._compute_prefix(regions)[:, None], State({}, {}))[1]

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        logits, state = self._run_with_cache(self._embed_tokens(tokens[..., None]), state)
        return self._map_logits(logits), state

    def _run_with_cache(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the language model's logits [B, K, V'] after `inputs` [B, K, T, D], and the next state.

        The state is its cache: each layer's keys, then its values.
        """
        from transformers import DynamicCache

        cache, past = DynamicCache(), [tensor.flatten(0, 1) for tensor in state.per_beam.values()]
        for layer_index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer_index)
        beam_shape = inputs.shape[:2]
        # transformers is renaming this argument, and would silently ignore the wrong name.
        argument = (
            "cache" if "cache" in inspect.signature(self.language_model.forward).parameters else "past_key_values"
        )
        select_last = None if inputs.shape[2] == 1 else lambda hidden: hidden[:, -1:]
        logits = self._compute_logits(
            select_last, inputs_embeds=inputs.flatten(0, 1), use_cache=True, **{argument: cache}
        )
        layers: Any = cache.layers
        cached = (tensor.unflatten(0, beam_shape) for layer in layers for tensor in (layer.keys, layer.values))
        per_beam = {str(index): tensor for index, tensor in enumerate(cached)}
        return logits[:, -1].unflatten(0, beam_shape), State({}, per_beam)

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        prefix = self._compute_prefix(regions)
        compute_logits = self._compute_packed_logits if self.packs_captions else self._compute_padded_logits
        return self._map_logits(compute_logits(prefix, captions)[0])

    def _compute_padded_logits(self, prefix: Tensor, captions: Captions) -> Tensor:
        """Return the logits [1, M, V'] from one right-padded row for each caption, which suits every architecture."""
        token_count = int(captions.mask.sum(1).max())
        mask, tokens = captions.mask[:, :token_count], previous_tokens(captions.tokens)[:, :token_count]
        return self._compute_logits(
            lambda hidden: hidden[:, prefix.shape[1] :][mask][None],
            inputs_embeds=torch.cat([prefix.index_select(0, captions.owner), self._embed_tokens(tokens)], dim=1),
            use_cache=False,
        )

    def _compute_packed_logits(self, prefix: Tensor, captions: Captions) -> Tensor:
        """Return the logits [1, M, V'] from one row for each image, in which its captions share their prefixes."""
        rows, prefix_length = ImageRows(captions, len(prefix)), prefix.shape[1]
        embeddings = self._embed_tokens(rows.token)
        prefix_positions = torch.arange(prefix_length, device=embeddings.device).expand(len(prefix), -1)
        # Every token attends to the prefix, which occurs once per image, and to no other caption.
        attention_mask = nn.functional.pad(rows.attention_mask, (prefix_length, 0, prefix_length, 0), value=True).tril()
        return self._compute_logits(
            lambda hidden: rows.gather_from_rows(hidden[:, prefix_length:]).index_select(0, rows.token_prefixes)[None],
            inputs_embeds=torch.cat([prefix, rows.scatter_to_rows(embeddings)], dim=1),
            position_ids=torch.cat([prefix_positions, prefix_length + rows.scatter_to_rows(rows.position)], dim=1),
            attention_mask=(~attention_mask) * embeddings.new_tensor(_MASKED_LOGIT),
            use_cache=False,
        )

    def _compute_logits(self, select_hidden: Callable[[Tensor], Tensor] | None, **inputs: Any) -> Tensor:
        """Return the language model's logits for `inputs`, in its own vocabulary of V' tokens.

        `select_hidden` maps the hidden states [N, T, D] to those that need logits, before the costly output layer.
        """
        output_layer = self.language_model.get_output_embeddings()
        if not self.uses_output_head:
            hidden = self.language_model.base_model(**inputs).last_hidden_state
            return output_layer(select_hidden(hidden) if select_hidden else hidden)
        if select_hidden is None:
            return self.language_model(**inputs).logits
        with output_layer.register_forward_pre_hook(lambda _, arguments: select_hidden(arguments[0])):
            return self.language_model(**inputs).logits

    def _compute_prefix(self, regions: Regions) -> Tensor:
        """Return the input embeddings [B, prefix, D] that represent `regions`."""
        memory = self.memory(regions)
        queries = self.prefix_queries.expand(len(memory), -1, -1)
        attended = nn.functional.scaled_dot_product_attention(queries, memory, memory, regions.mask[:, None])
        features = torch.cat([attended, memory[:, :1].expand_as(attended)], dim=-1)
        return 0.2 * self.prefix_projection(features) + self.prefix_bias

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        model_tokens = torch.where(
            tokens < len(SPECIAL_TOKENS), self.vocabulary.eos_token_id, tokens - len(SPECIAL_TOKENS)
        )
        return self.language_model.get_input_embeddings()(model_tokens)

    def _map_logits(self, model_logits: Tensor) -> Tensor:
        """Return the language model's logits [..., V'] as logits [..., V] over `self.vocabulary`."""
        padding = (len(SPECIAL_TOKENS), len(self.vocabulary) - len(SPECIAL_TOKENS) - model_logits.shape[-1])
        logits = nn.functional.pad(model_logits, padding, value=_MASKED_LOGIT)
        logits[..., self.vocabulary.suppressed_ids] = _MASKED_LOGIT
        logits[..., END] = model_logits[..., self.vocabulary.eos_token_id]
        return logits


def pin_base_model(vocabulary: SubwordVocabulary, name: str) -> SubwordVocabulary:
    """Return `vocabulary` with the commit of the hub model `name`, or the digest of the directory `name`'s weights."""
    directory = resolve_model_directory(name, None, (_WEIGHTS_FILE,))
    base_model: dict[str, Any] = {"name": name, "revision": directory.name}
    if directory == Path(name):
        if not (directory / _WEIGHTS_FILE).is_file():  # sharded weights, which stay in the checkpoint
            return vocabulary
        base_model = {"name": str(directory.absolute()), "revision": _hash_weights(directory)}
    return _replace_architecture(vocabulary, vocabulary.architecture | {BASE_MODEL_KEY: base_model})


def unpin_base_model(vocabulary: SubwordVocabulary) -> SubwordVocabulary:
    """Return `vocabulary` without a base model, for a run whose weights will differ from it."""
    architecture = {key: value for key, value in vocabulary.architecture.items() if key != BASE_MODEL_KEY}
    return _replace_architecture(vocabulary, architecture)


def load_base_weights(name: str, revision: str | None) -> dict[str, Tensor]:
    """Return the fp32 weights of the language model `name` at `revision`, as `pin_base_model` recorded them."""
    if revision is not None and Path(name).is_absolute() and _hash_weights(Path(name)) != revision:
        raise UserError(
            f"The run's frozen language model, {Path(name, _WEIGHTS_FILE)}, is missing or has changed. "
            "Restore it, or put a link to it at that path."
        )
    directory = resolve_model_directory(name, revision, (_WEIGHTS_FILE,))
    with torch.random.fork_rng(devices=[]):
        weights: dict[str, Tensor] = load_transformer("AutoModelForCausalLM", directory).float().state_dict()
    return weights


def _hash_weights(directory: Path) -> str | None:
    path = directory / _WEIGHTS_FILE
    return compute_file_digests([path])[0] if path.is_file() else None


def _replace_architecture(vocabulary: SubwordVocabulary, architecture: dict[str, Any]) -> SubwordVocabulary:
    replaced = copy(vocabulary)
    replaced.architecture = architecture
    return replaced


def _remove_code_settings(settings: Any) -> Any:
    """Return `settings` without the keys that can make transformers download and run a module or a kernel."""
    if not isinstance(settings, dict):
        return settings
    unsafe_fragments = ("auto_map", "implementation", "quantization", "custom_")
    return {
        key: _remove_code_settings(value)
        for key, value in settings.items()
        if not any(fragment in key for fragment in unsafe_fragments)
    }
