"""Bidirectional GRU and LSTM sentence encoders."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from captioner.nn.dropout import Dropout
from captioner.nn.recurrence import apply_gru_cell, apply_lstm_cell, make_recurrent_linear
from captioner.packing import Packing, Trace
from captioner.registry import register


class BidirectionalEncoder(nn.Module):
    """s_t = U x_t + gain * W (f_t + g_t), for the embedding x_t, the forward state f_t and the backward state g_t.

    U is the identity if the embedding has `width` dimensions. W is initialized to 0, so the encoder starts as a bag of
    words. A small `gain` keeps it close to one: on a small data set, unconstrained states memorize the captions.
    """

    cell_type: type[nn.GRUCell | nn.LSTMCell]  # only holds the weights, which `step_function` applies
    step_function: Callable[..., tuple[Tensor, ...]]
    state_count: int

    def __init__(self, embedding: nn.Embedding, width: int, hidden: int, gain: float, dropout: float) -> None:
        super().__init__()
        word_width = embedding.embedding_dim
        self.embedding, self.hidden, self.gain = embedding, hidden, gain
        self.input_projection = nn.Sequential(nn.Linear(word_width, hidden, bias=False), nn.LayerNorm(hidden))
        self.cells = nn.ModuleList(self.cell_type(hidden, hidden) for _ in range(2))
        self.output_projection = nn.Linear(hidden, width, bias=False)
        self.skip_projection = nn.Identity() if word_width == width else nn.Linear(word_width, width, bias=False)
        self.dropout, self.trace = Dropout(dropout), Trace()
        nn.init.zeros_(self.output_projection.weight)

    def forward(self, tokens: Tensor, packing: Packing) -> Tensor:
        """Return the word vectors [M, D] of the packed `tokens` [M]."""
        embeddings = self.embedding(tokens)
        inputs = self.dropout(self.input_projection(embeddings))
        forward_states = self._run_direction(self.cells[0], inputs, packing, reverse=False)
        backward_states = self._run_direction(self.cells[1], inputs, packing, reverse=True)
        skip_vectors = self.skip_projection(embeddings)
        return skip_vectors + self.output_projection(self.dropout(forward_states + backward_states) * self.gain)

    def _run_direction(self, cell: Any, inputs: Tensor, packing: Packing, reverse: bool) -> Tensor:
        step = partial(self.step_function, make_recurrent_linear(cell.weight_hh, cell.bias_hh))
        projected_inputs = nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih)
        return self.trace(packing.scan(step, projected_inputs, self.hidden, reverse, self.state_count), packing)


@register("encoder", "gru")
class BidirectionalGRU(BidirectionalEncoder):
    cell_type, step_function, state_count = nn.GRUCell, staticmethod(apply_gru_cell), 1


@register("encoder", "lstm")
class BidirectionalLSTM(BidirectionalEncoder):
    cell_type, step_function, state_count = nn.LSTMCell, staticmethod(apply_lstm_cell), 2
