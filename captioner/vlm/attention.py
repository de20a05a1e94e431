"""Attention in which an image's captions or beams share one prefix.

transformers calls `dispatch_attention` in each layer, in place of its own kernel. H is the number of query heads, G of
key-value heads, and E is a head's width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_IMPLEMENTATION_NAME = "captioner_shared_prefix"


class LayerOptions(NamedTuple):
    """The settings of one attention layer."""

    layer_index: int
    scale: float
    dropout: float
    window: int | None  # a query attends to at most this many tokens, itself included
    softcap: float | None


class PackedAttention:
    """Attention over one row of S tokens for each image, while the other layers see only the M real tokens.

    `token_mask` [B, S] marks the real tokens, `attention_mask` [B, S, S] is True where a query attends to a key, and
    `offsets` [B, S] is each token's index in its own sequence. With `records_cache`, `cache` receives each layer's
    keys and then its values, each [B, G, S, E].
    """

    def __init__(self, token_mask: Tensor, attention_mask: Tensor, offsets: Tensor, records_cache: bool) -> None:
        self.real_indices = token_mask.flatten().nonzero()[:, 0]
        self.packed_indices = (token_mask.flatten().cumsum(0) - 1).clamp(min=0).view(token_mask.shape)
        self.records_cache, self.cache = records_cache, list[Tensor]()
        # Padding attends to itself, so that no softmax is empty.
        diagonal = torch.eye(token_mask.shape[1], dtype=torch.bool, device=token_mask.device)
        self._mask, self._offsets = (attention_mask & token_mask[:, None]) | diagonal, offsets
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """Return the output [1, M, H, E] for `query` [1, H, M, E], and `key` and `value` [1, G, M, E]."""
        query, key, value = (self._scatter_to_rows(tensor.to(value.dtype)) for tensor in (query, key, value))
        if self.records_cache:
            self.cache += [key, value]
        if (window := options.window) not in self._biases:
            is_near = window is None or self._offsets[:, :, None] - self._offsets[:, None] < window
            self._biases[window] = _convert_to_bias(self._mask & is_near, value.dtype)
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        output = _compute_attention(query, key, value, self._biases[window], options)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.real_indices)[None]

    def _scatter_to_rows(self, tensor: Tensor) -> Tensor:
        rows = tensor.squeeze(0).transpose(0, 1).index_select(0, self.packed_indices.flatten())
        return rows.unflatten(0, self.packed_indices.shape).transpose(1, 2)


class BeamAttention:
    """Attention of one new token for each of K beams, over a cache that all beams of an image share.

    `cache` [B, 2 * layers, G, S, E] has the keys and values of the prefix and of every token that a beam has read. Its
    last K entries are filled here. `mask` [B, K, S] marks each beam's own sequence, so that a search reorders only it.
    """

    def __init__(self, cache: Tensor, mask: Tensor) -> None:
        self._cache, self._new_entries = cache.unbind(1), cache[..., -mask.shape[1] :, :].unbind(1)
        self._mask, self._biases = mask, dict[int | None, Tensor]()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """Return the output [B, K, H, E] for `query` [B, H, K, E], and `key` and `value` [B, G, K, E]."""
        index = 2 * options.layer_index
        self._new_entries[index].copy_(key)
        self._new_entries[index + 1].copy_(value)
        if (window := options.window) not in self._biases:
            is_near = window is None or self._mask.flip(-1).cumsum(-1).flip(-1) <= window
            mask = (self._mask & is_near).repeat(1, query.shape[1] // key.shape[1], 1)
            self._biases[window] = _convert_to_bias(mask, value.dtype)
        # The heads that share keys become more queries of one head, so the cache is not repeated for them.
        grouped = query.to(value.dtype).reshape(*key.shape[:2], -1, key.shape[3])
        output = _compute_attention(grouped, self._cache[index], self._cache[index + 1], self._biases[window], options)
        return output.reshape(query.shape).transpose(1, 2)


def _convert_to_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the additive form [B, 1, Q, S] of `mask` [B, Q, S], with the row alignment that CUDA's kernel needs."""
    bias = mask.new_zeros(*mask.shape[:2], -(-mask.shape[2] // 16) * 16, dtype=dtype)[..., : mask.shape[2]]
    return bias.masked_fill_(~mask, -torch.inf)[:, None]


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: LayerOptions) -> Tensor:
    _, scale, dropout, _, softcap = options
    if softcap is None:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    scores = (query @ key.mT * (scale / softcap)).tanh() * softcap + bias
    return torch.nn.functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


def dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    shared_attention: PackedAttention | BeamAttention,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface with the `shared_attention` that the text model was called with."""
    options = LayerOptions(module.layer_idx, scaling, dropout, sliding_window, softcap)
    return shared_attention(query, key, value, options), None


def install_attention(text_model: Any) -> None:
    """Make `text_model` compute attention with its `shared_attention` argument, which every call must then pass."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION_NAME, dispatch_attention)
    text_model.set_attn_implementation(_IMPLEMENTATION_NAME)
