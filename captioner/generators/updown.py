"""The generator of Anderson et al., "Bottom-Up and Top-Down Attention for Image Captioning" (2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from captioner.generators.base import Generator, State
from captioner.generators.layers import Readout, RegionMemory
from captioner.generators.prefixes import Prefixes
from captioner.nn.compilation import compile_when_enabled
from captioner.nn.dropout import Dropout
from captioner.nn.recurrence import LinearMap, apply_lstm_gates, make_recurrent_linear
from captioner.packing import Trace, build_packing
from captioner.projections.linear import RegionProjection
from captioner.registry import register
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import Vocabulary

_STATE_NAMES = ("attention_hidden", "attention_cell", "language_hidden", "language_cell")


@register("generator", "updown")
class UpDown(Generator):
    """An attention LSTM (h1) that weights the regions v_i, and a language LSTM (h2) that predicts the next word.

        h1_t = LSTM([h2_{t-1}, v_0, x_t], h1_{t-1})
        a_t  = softmax_i(w . tanh(W_v v_i + W_h h1_t))
        h2_t = LSTM([sum_i a_ti v_i, h1_t], h2_{t-1}),    y_t = softmax(readout(h2_t))

    The LSTMs have width `hidden`, and w has width `attention`. v_0 is the whole image, where the paper has the regions'
    mean. The method `attention` returns a_t for given captions, and after a step it is `state.per_beam["attention"]`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        hidden: int,
        attention: int,
        dropout: float,
        tie: bool,
    ) -> None:
        super().__init__()
        width = projection.width
        self.embedding, self.memory, self.hidden = embedding, RegionMemory(projection, dropout), hidden
        # The attention LSTM's matrix is split in three, so that the terms of x_t and v_0 are outside the time loop.
        self.input_projection = nn.Sequential(
            nn.LayerNorm(embedding.embedding_dim), nn.Linear(embedding.embedding_dim, 4 * hidden)
        )
        self.image_projection = nn.Linear(width, 4 * hidden, bias=False)
        self.attention_lstm = nn.Linear(2 * hidden, 4 * hidden, bias=False)
        self.key_projection = nn.Linear(width, attention)
        self.query_projection = nn.Linear(hidden, attention, bias=False)
        self.score_projection = nn.Linear(attention, 1, bias=False)
        self.language_lstm = nn.Linear(width + 2 * hidden, 4 * hidden)
        self.readout, self.dropout = Readout(hidden, embedding, tie), Dropout(dropout)
        self.trace = Trace()

    def start(self, regions: Regions) -> State:
        memory = self.memory(regions)
        keys = 2 * self.key_projection(memory)  # see `_compute_attention`
        per_image = {"values": memory.to(keys.dtype), "keys": keys, "mask": regions.mask}
        per_beam = dict.fromkeys(_STATE_NAMES, keys.new_zeros(len(keys), 1, self.hidden))
        return State({**per_image, "image": self.image_projection(memory[:, :1])}, per_beam)

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        inputs = self._project_tokens(tokens) + state.per_image["image"]
        per_beam = _apply_cell(self._get_recurrent_layers(), self.score_projection.weight, inputs, state)
        return self.readout(self.dropout(per_beam["language_hidden"])), State(state.per_image, per_beam)

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        packing, prefixes = build_packing(captions), Prefixes(captions)
        _, language_hidden = (
            self.trace(states.index_select(0, packing.pack(prefixes.table)), packing)
            for states in self._unroll_prefixes(regions, prefixes, "attention_hidden", "language_hidden")
        )
        return self.readout(self.dropout(packing.order_by_caption(language_hidden)))

    def attention(self, regions: Regions, captions: Captions) -> Tensor:
        """Return the attention weights [M, R] with which each of `captions.tokens[captions.mask]` is predicted."""
        prefixes = Prefixes(captions)
        return self._unroll_prefixes(regions, prefixes, "attention")[0][prefixes.token_prefixes]

    def _unroll_prefixes(self, regions: Regions, prefixes: Prefixes, *names: str) -> list[Tensor]:
        """Return the state tensors `names` after every prefix, [P, ...] each. A prefix is an image with one beam."""
        per_image, per_beam = self.start(regions)
        inputs = self._project_tokens(prefixes.token)[:, None] + per_image.pop("image").index_select(0, prefixes.image)
        layers = [make_recurrent_linear(layer.weight, layer.bias) for layer in self._get_recurrent_layers()]
        score_weight = self.score_projection.weight.to(inputs.dtype)
        steps = (tensor.split(prefixes.sizes) for tensor in (inputs, prefixes.image, prefixes.parent))
        states = []
        for step_inputs, image, parent in zip(*steps, strict=True):
            parent_per_beam = {name: per_beam[name].index_select(0, parent) for name in _STATE_NAMES}
            parent_state = State(per_image, {}).keep(image)._replace(per_beam=parent_per_beam)
            per_beam = _apply_cell(layers, score_weight, step_inputs, parent_state)
            states.append(per_beam)
        return [torch.cat([state[name] for state in states]).squeeze(1) for name in names]

    def _project_tokens(self, tokens: Tensor) -> Tensor:
        return self.input_projection(self.dropout(self.embedding(tokens)))

    def _get_recurrent_layers(self) -> list[nn.Linear]:
        return [self.attention_lstm, self.query_projection, self.language_lstm]


def _apply_cell(layers: Sequence[LinearMap], score_weight: Tensor, inputs: Tensor, state: State) -> dict[str, Tensor]:
    """Return the per-beam tensors that follow `state`. The locals are named as in the equations of `UpDown`."""
    attention_lstm, query_projection, language_lstm = layers
    h1, c1, h2, c2 = (state.per_beam[name] for name in _STATE_NAMES)
    keys, values, mask = (state.per_image[name] for name in ("keys", "values", "mask"))
    h1, c1 = apply_lstm_gates(attention_lstm(torch.cat([h1, h2], dim=-1)), c1, inputs)
    weights, attended = _compute_attention(keys, values, mask, query_projection(h1), score_weight)
    h2, c2 = apply_lstm_gates(language_lstm(torch.cat([attended, h1, h2], dim=-1)), c2)
    return dict(zip(_STATE_NAMES, (h1, c1, h2, c2), strict=True), attention=weights)


@compile_when_enabled
def _compute_attention(
    doubled_keys: Tensor, values: Tensor, mask: Tensor, queries: Tensor, score_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the attention weights [B, K, R], and the weighted mean [B, K, D] of `values` [B, R, D].

    tanh(x) is 2 sigmoid(2 x) - 1, whose constant a softmax ignores, and a CPU's sigmoid is far faster. The sums are not
    matrix products: oneDNN builds a kernel for each row count, and these would overflow its kernel cache.
    """
    scores = doubled_keys[:, None].add(queries[:, :, None], alpha=2).sigmoid_().mul(score_weight).sum(-1)
    weights = torch.where(mask[:, None], 2 * scores, -torch.inf).softmax(-1).to(values.dtype)
    return weights, (weights[..., None] * values[:, None]).sum(2)
