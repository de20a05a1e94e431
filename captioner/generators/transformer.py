"""A transformer decoder (Vaswani et al., 2017) over the image's regions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.generators.base import Generator, State
from captioner.generators.layers import Readout, RegionMemory
from captioner.generators.rows import ImageRows
from captioner.nn.compilation import compile_when_enabled
from captioner.nn.dropout import Dropout
from captioner.nn.masking import make_additive_mask
from captioner.projections.linear import RegionProjection
from captioner.registry import register
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import Vocabulary

Attention = Callable[[Tensor], Tensor]  # from the tokens' projections to their attended values
_CACHE_NAMES = ("keys", "values")


@register("generator", "transformer")
class Transformer(Generator):
    """`layers` pre-norm layers of self-attention, cross-attention to the regions, and a feed-forward block.

    They have width `hidden` and H = `heads` heads, and the feed-forward block is `expansion` times as wide. Positions
    are sinusoidal. There is no encoder, since the backbone has encoded the image. The whole image's vector is also
    added to every word's, which speeds up learning from few images.

    Each layer's keys and values of an image are computed once and shared by its captions or beams, and those of the
    generated tokens are cached.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        hidden: int,
        layers: int,
        heads: int,
        expansion: int,
        dropout: float,
        tie: bool,
    ) -> None:
        super().__init__()
        for key, value in {"layers": layers, "heads": heads, "expansion": expansion}.items():
            if value < 1:
                raise UserError(f"generator.{key} must be 1 or more; got {value}.")
        if hidden % heads or hidden % 2:
            raise UserError(f"generator.hidden must be even and a multiple of heads ({heads}); got {hidden}.")
        self.embedding, self.memory = embedding, RegionMemory(projection, dropout)
        self.hidden, self.heads = hidden, heads
        word_width = embedding.embedding_dim
        self.input_projection = nn.Sequential(
            nn.LayerNorm(word_width), nn.Identity() if word_width == hidden else nn.Linear(word_width, hidden)
        )
        self.layers = nn.ModuleList(_DecoderLayer(hidden, expansion, dropout) for _ in range(layers))
        self.key_value_projections = nn.ModuleList(nn.Linear(projection.width, 2 * hidden) for _ in range(layers))
        self.image_projection = nn.Linear(projection.width, hidden)
        self.norm, self.dropout = nn.LayerNorm(hidden), Dropout(dropout)
        self.readout = Readout(hidden, embedding, tie)

    def start(self, regions: Regions) -> State:
        memory = self.memory(regions)
        image = self.image_projection(memory[:, :1])
        per_image = {"image": image, "mask": make_additive_mask(regions.mask[:, None, None], image.dtype)}
        memory, cache = memory.to(image.dtype), {}
        for layer_index, key_value_projection in enumerate(self.key_value_projections):
            for name, heads in zip(_CACHE_NAMES, self._split_heads(key_value_projection(memory)), strict=True):
                per_image[f"{name}{layer_index}"] = heads
                cache[f"{name}{layer_index}"] = heads[:, None, :, :0]  # [B, 1, H, 0, D / H]: no tokens yet
        return State(per_image, cache)

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        cache = dict(state.per_beam)

        def make_self_attention(layer_index: int) -> Attention:
            def apply_self_attention(projected: Tensor) -> Tensor:
                query, *key_and_value = self._split_heads(projected[:, :, None])
                names = [f"{name}{layer_index}" for name in _CACHE_NAMES]
                for name, entry in zip(names, key_and_value, strict=True):
                    cache[name] = torch.cat([cache[name], entry], dim=-2)
                operands = (query, *(cache[name] for name in names))
                return _compute_attention(*(tensor.flatten(0, 1) for tensor in operands)).view(*tokens.shape, -1)

            return apply_self_attention

        position = torch.full_like(tokens[:1, :1], cache["keys0"].shape[-2])
        hidden = self._embed_inputs(tokens, position, state.per_image["image"])
        for layer_index, layer in enumerate(self.layers):
            hidden = layer(hidden, make_self_attention(layer_index), self._make_cross_attention(state, layer_index))
        return self.readout(self.norm(hidden)), State(state.per_image, cache)

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        state, rows = self.start(regions), ImageRows(captions, len(regions.mask))
        image = state.per_image["image"][:, 0].index_select(0, rows.image)
        additive_mask = make_additive_mask(rows.attention_mask, image.dtype)
        if rows.row_images is not None:
            state = State(state.per_image, {}).keep(rows.row_images)

        def apply_self_attention(projected: Tensor) -> Tensor:
            queries, keys, values = self._split_heads(projected)
            return _compute_attention(queries, keys, values, additive_mask)

        def wrap_in_rows(attention: Attention) -> Attention:
            return lambda projected: rows.gather_from_rows(attention(rows.scatter_to_rows(projected)))

        hidden = self._embed_inputs(rows.token, rows.position, image)
        for layer_index, layer in enumerate(self.layers):
            cross_attention = self._make_cross_attention(state, layer_index)
            hidden = layer(hidden, wrap_in_rows(apply_self_attention), wrap_in_rows(cross_attention))
        return self.readout(self.norm(hidden).index_select(0, rows.token_prefixes))

    def _embed_inputs(self, tokens: Tensor, positions: Tensor, image: Tensor) -> Tensor:
        """Return the first layer's inputs, in the dtype of the matrix products so that no layer has to cast them."""
        angles = positions[..., None] * torch.logspace(0, -2, self.hidden // 2, device=tokens.device)
        embeddings = self.input_projection(self.embedding(tokens)) + torch.cat([angles.sin(), angles.cos()], dim=-1)
        return self.dropout(embeddings.to(image.dtype)) + image

    def _make_cross_attention(self, state: State, layer_index: int) -> Attention:
        keys, values = (state.per_image[f"{name}{layer_index}"] for name in _CACHE_NAMES)
        return lambda queries: _compute_attention(self._split_heads(queries)[0], keys, values, state.per_image["mask"])

    def _split_heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Return `projected` [..., S, n D] as n contiguous tensors [..., H, S, D / H]."""
        heads = projected.unflatten(-1, (-1, self.heads, self.hidden // self.heads))
        return heads.movedim(-3, 0).transpose(-3, -2).contiguous().unbind()


@compile_when_enabled
def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor, additive_mask: Tensor | None = None) -> Tensor:
    """Return the attended values [B, Q, D] for `queries` [B, H, Q, D / H] and `keys` and `values` [B, H, S, D / H]."""
    if queries.device.type != "cpu":
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, additive_mask)
    else:  # on a CPU, and at a caption's length, the fused kernel takes four times as long as this
        scores, scale = queries @ keys.mT, queries.shape[-1] ** -0.5
        scores = scores * scale if additive_mask is None else additive_mask.add(scores, alpha=scale)
        attended = scores.softmax(-1) @ values
    return attended.transpose(1, 2).flatten(2)


class _DecoderLayer(nn.Module):
    """The position-wise operations of a layer. The attentions are arguments, as they differ when decoding."""

    def __init__(self, width: int, expansion: int, dropout: float) -> None:
        super().__init__()
        # One of each for the self-attention, the cross-attention and the feed-forward block.
        self.input_projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, factor * width)) for factor in (3, 1, expansion)
        )
        self.output_projections = nn.ModuleList(nn.Linear(factor * width, width) for factor in (1, 1, expansion))
        self.dropout = Dropout(dropout)

    def forward(self, hidden: Tensor, self_attention: Attention, cross_attention: Attention) -> Tensor:
        for input_projection, operation, output_projection in zip(
            self.input_projections, (self_attention, cross_attention, torch.relu_), self.output_projections, strict=True
        ):
            hidden = hidden + self.dropout(output_projection(operation(input_projection(hidden))))
        return hidden
