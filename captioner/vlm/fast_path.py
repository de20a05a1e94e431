"""The fast path: an image is encoded once, and its captions or beams follow one shared prefix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from captioner.generators.base import State
from captioner.generators.rows import ImageRows
from captioner.structures import Captions
from captioner.vlm.attention import BeamAttention, PackedAttention, install_attention
from captioner.vlm.generator import VlmGenerator, compute_positions
from captioner.vlm.inputs import VlmInputs, list_examples
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.tower import compute_image_features
from captioner.vlm.tuning import TuningOptions
from captioner.vlm.weights import is_tower_name, remove_parameters

_CACHE_GROWTH_STEPS = 16  # a full cache is copied into one with room for this many more steps
# These compute the same function as `nn.RMSNorm`, in eight kernels instead of one.
_RMS_NORM_NAMES = frozenset(
    f"{name}RMSNorm" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2VL", "Qwen2_5_VL")
)


class _Rows(NamedTuple):
    """One row of S tokens for each image. The prefix is left-padded, so it ends in the same column of every row."""

    ids: Tensor  # [B, S] the model's token ids
    mask: Tensor  # [B, S]
    positions: Tensor  # [B, S, A] rotary positions
    offsets: Tensor  # [B, S] the index in the token's own padded sequence
    attention_mask: Tensor  # [B, S, S]

    def get_next_positions(self) -> Tensor:
        """Return the position [B] of a token that follows each row."""
        return self.positions.amax((1, 2)) + 1


class SharedPrefixGenerator(VlmGenerator):
    """A decoder-only model whose image features replace placeholder tokens.

    In training, an image's row holds its prefix and then the prefix tree of its captions. Linear layers skip the
    padding, and the output layer sees only caption tokens. In a search, beams share one key-value cache,
    to which `step` appends in place, so a state can be continued only once.
    """

    def __init__(self, model: Any, processor: VlmProcessor, tuning: TuningOptions) -> None:
        super().__init__(model, processor, tuning)
        self.reads_features = not tuning.train_vision
        if self.reads_features:
            remove_parameters(model, is_tower_name)
        install_attention(model.get_decoder())
        _fuse_normalization(model.get_decoder())

    def forward(self, inputs: VlmInputs, captions: Captions) -> Tensor:  # type: ignore[override]
        tree = ImageRows(Captions(*captions), len(inputs.mask))
        with self._autocast():
            prefix, features = self._build_prefix(inputs)
            self._validate_length(prefix.ids.shape[1] + len(tree.sizes) - 1)
            hidden, attention = self._run_rows(self._append_captions(prefix, tree), features, records_cache=False)
            indices = tree.gather_from_rows(attention.packed_indices[:, prefix.ids.shape[1] - 1 :])
            logits = self._compute_logits(hidden.index_select(0, indices[tree.token_prefixes]))
        return self._map_logits(logits, is_decoding=False)

    def start(self, inputs: VlmInputs) -> State:  # type: ignore[override]
        with self._autocast():
            prefix, features = self._build_prefix(inputs)
            self._validate_length(prefix.ids.shape[1])
            hidden, attention = self._run_rows(prefix, features, records_cache=True)
        last_hidden = hidden.index_select(0, attention.packed_indices[:, -1])
        per_image = {"hidden": last_hidden, "cache": torch.stack(attention.cache, dim=1)}
        return State(per_image, {"mask": prefix.mask[:, None], "position": prefix.get_next_positions()[:, None]})

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        cache, beam_count = state.per_image["cache"], tokens.shape[1]
        mask, positions = (
            state.per_beam["mask"].expand(-1, beam_count, -1),
            state.per_beam["position"].expand_as(tokens),
        )
        with self._autocast():
            if "hidden" in state.per_image:  # the prefix's last token stands for START
                hidden = state.per_image["hidden"][:, None].expand(-1, beam_count, -1)
            else:
                new_entries = torch.eye(beam_count, dtype=torch.bool, device=mask.device).expand(len(mask), -1, -1)
                mask = torch.cat([mask, new_entries], dim=2)
                if mask.shape[2] > cache.shape[3]:
                    cache = torch.nn.functional.pad(cache, (0, 0, 0, _CACHE_GROWTH_STEPS * beam_count))
                attention = BeamAttention(cache[..., : mask.shape[2], :], mask)
                embeddings = self.model.get_input_embeddings()(self._to_model_ids(tokens))
                hidden, positions = self._run_text_model(embeddings, positions, attention), positions + 1
            logits = self._compute_logits(hidden)
        next_state = State({"cache": cache}, {"mask": mask, "position": positions})
        return self._map_logits(logits, is_decoding=True), next_state

    def _build_prefix(self, inputs: VlmInputs) -> tuple[_Rows, Tensor]:
        """Return the rows of the images and prompts of `inputs`, and the features [R, D] of all their image tokens."""
        examples, device = list_examples(inputs), inputs.mask.device
        sequences = [self.processor.build_model_inputs(image, prompt) for image, prompt in examples]

        def pad_left(tensors: list[Tensor]) -> Tensor:
            return pad_sequence(tensors, batch_first=True, padding_side="left").to(device)

        ids = pad_left([sequence["input_ids"][0] for sequence in sequences])
        mask = pad_left([torch.ones(sequence["input_ids"].shape[1], dtype=torch.bool) for sequence in sequences])
        positions = pad_left([compute_positions(self.model, sequence).T for sequence in sequences])
        offsets = torch.arange(ids.shape[1], device=device).expand_as(ids)
        attention_mask = offsets[:, :, None] >= offsets[:, None]
        if (token_type := self.processor.family.bidirectional_token_type) is not None:
            in_block = pad_left([sequence["token_type_ids"][0] == token_type for sequence in sequences])
            attention_mask |= in_block[:, :, None] & in_block[:, None]
        if self.reads_features:
            features = inputs.features[inputs.mask]
        else:
            features = compute_image_features(self.model, self.processor, [image for image, _ in examples], device)
        return _Rows(ids, mask, positions, offsets, attention_mask), features

    def _append_captions(self, prefix: _Rows, tree: ImageRows) -> _Rows:
        """Return `prefix` followed by the nodes of `tree`, but for its root, which the prefix's last token is."""
        ids, depths = (tree.scatter_to_rows(row)[:, 1:] for row in (self._to_model_ids(tree.token), tree.position))
        prefix_length, node_count = prefix.ids.shape[1], ids.shape[1]
        positions = (prefix.get_next_positions()[:, None] + depths - 1)[..., None]
        prefix_queries = torch.nn.functional.pad(prefix.attention_mask, (0, node_count), value=False)
        node_queries = torch.nn.functional.pad(tree.attention_mask[:, 0, 1:, 1:], (prefix_length, 0), value=True)
        positions = positions.expand(-1, -1, prefix.positions.shape[2])
        nodes = _Rows(ids, depths > 0, positions, prefix_length + depths - 1, node_queries)
        pairs = zip(prefix._replace(attention_mask=prefix_queries), nodes, strict=True)
        return _Rows(*(torch.cat(pair, dim=1) for pair in pairs))

    def _run_rows(self, rows: _Rows, features: Tensor, records_cache: bool) -> tuple[Tensor, PackedAttention]:
        """Return the last hidden states [M, D] of the real tokens of `rows`, and the attention that indexes them."""
        attention = PackedAttention(rows.mask, rows.attention_mask, rows.offsets, records_cache)
        ids, positions = (tensor.flatten(0, 1)[attention.real_indices] for tensor in (rows.ids, rows.positions))
        is_image = ids == self.processor.image_token_id
        embeddings = self.model.get_input_embeddings()(ids.masked_fill(is_image, 0))
        embeddings = embeddings.masked_scatter(is_image[:, None], features.to(embeddings.dtype))
        return self._run_text_model(embeddings[None], positions.T[:, None].squeeze(0), attention)[0], attention

    def _run_text_model(
        self, embeddings: Tensor, positions: Tensor, attention: PackedAttention | BeamAttention
    ) -> Tensor:
        return self.model.get_decoder()(
            inputs_embeds=embeddings, position_ids=positions, use_cache=False, shared_attention=attention
        ).last_hidden_state

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden)
        softcap = getattr(self.processor.config.get_text_config(), "final_logit_softcapping", None)
        if softcap is not None and self.processor.family.applies_logit_softcapping:
            return (logits / softcap).tanh() * softcap
        return logits


class _FusedRmsNorm(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight, epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # the kernel accumulates in single precision already
            return torch.nn.functional.rms_norm(
                hidden.to(self.weight.dtype), self.weight.shape, self.weight, self.epsilon
            )


def _fuse_normalization(text_model: Any) -> None:
    """Replace the normalization layers of `text_model`. A small model on a GPU is bound by its kernel count."""
    for name, module in list(text_model.named_modules()):
        if type(module).__name__ in _RMS_NORM_NAMES:
            text_model.set_submodule(name, _FusedRmsNorm(module.weight, module.variance_epsilon))
