"""LSTM and GRU generators, after Vinyals et al., "Show and Tell" (2015)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from captioner.generators.base import Generator, State, previous_tokens
from captioner.generators.layers import Readout
from captioner.nn.dropout import Dropout
from captioner.nn.recurrence import apply_gru_cell, apply_lstm_cell, make_recurrent_linear
from captioner.packing import Trace, build_packing
from captioner.projections.linear import RegionProjection
from captioner.registry import register
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import Vocabulary


class GatedRNN(Generator):
    """A gated RNN of width `hidden`, conditioned on the projected whole image v_0.

        h_t = cell(x_t + W_x v_0, h_{t-1}),    h_0 = tanh(W_h v_0),    y_t = softmax(readout(h_t + W_o v_0))

    The paper feeds v_0 once, as a first word. Here it is an input of every step, which scores higher. `tie` shares the
    word embedding with the readout.
    """

    reads_boxes = False
    gate_count: int
    state_names: tuple[str, ...]  # the first is the hidden state
    apply_cell: Callable[..., tuple[Tensor, ...]]

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        hidden: int,
        dropout: float,
        tie: bool,
    ) -> None:
        super().__init__()
        self.embedding, self.projection = embedding, projection
        self.image_widths = [embedding.embedding_dim, hidden, hidden]  # of W_x v_0, W_h v_0 and W_o v_0
        self.image_projection = nn.Linear(projection.width, sum(self.image_widths))
        self.norm = nn.LayerNorm(embedding.embedding_dim)
        self.input_projection = nn.Linear(embedding.embedding_dim, self.gate_count * hidden)
        self.recurrent_projection = nn.Linear(hidden, self.gate_count * hidden)
        self.readout, self.dropout = Readout(hidden, embedding, tie), Dropout(dropout)
        self.trace = Trace()

    def start(self, regions: Regions) -> State:
        image = self.image_projection(self.projection.whole(regions))[:, None]
        input_bias, initial_state, output_bias = image.split(self.image_widths, dim=-1)
        per_image = {"input_bias": input_bias, "output_bias": output_bias}
        return State(per_image, dict.fromkeys(self.state_names, initial_state.tanh()))

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        inputs = self._project_inputs(tokens, state.per_image["input_bias"])
        next_state = self.apply_cell(self.recurrent_projection, inputs, *state.per_beam.values())
        logits = self.readout(self.dropout(next_state[0] + state.per_image["output_bias"]))
        return logits, State(state.per_image, dict(zip(self.state_names, next_state, strict=True)))

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        packing, state = build_packing(captions), self.start(regions)
        owner = captions.owner[packing.caption]  # [M]; the first N are those of the captions, longest first
        input_bias, output_bias = (tensor[:, 0].index_select(0, owner) for tensor in state.per_image.values())
        initial_state = [tensor[:, 0].index_select(0, owner[: packing.sizes[0]]) for tensor in state.per_beam.values()]
        inputs = self._project_inputs(packing.pack(previous_tokens(captions.tokens)), input_bias)
        recurrent_projection = make_recurrent_linear(self.recurrent_projection.weight, self.recurrent_projection.bias)
        hidden = packing.unroll(partial(self.apply_cell, recurrent_projection), inputs, initial_state)
        return self.readout(self.dropout(packing.order_by_caption(self.trace(hidden, packing) + output_bias)))

    def _project_inputs(self, tokens: Tensor, input_bias: Tensor) -> Tensor:
        return self.input_projection(self.dropout(self.norm(self.embedding(tokens)).to(input_bias.dtype) + input_bias))


@register("generator", "lstm")
class LSTMGenerator(GatedRNN):
    """A `GatedRNN` with an LSTM cell, whose cell state also starts at h_0."""

    gate_count = 4
    state_names = ("hidden", "cell")
    apply_cell = staticmethod(apply_lstm_cell)


@register("generator", "gru")
class GRUGenerator(GatedRNN):
    """A `GatedRNN` with a GRU cell."""

    gate_count = 3
    state_names = ("hidden",)
    apply_cell = staticmethod(apply_gru_cell)
