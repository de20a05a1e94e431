"""The bidirectional RNN sentence encoder."""

from functools import partial

from torch import Tensor, nn

from captioner.nn.dropout import Dropout
from captioner.nn.recurrence import apply_relu_cell, make_recurrent_linear
from captioner.packing import Packing, Trace
from captioner.registry import register


@register("encoder", "brnn")
class BRNN(nn.Module):
    """The contextual word vectors s_t of Karpathy and Fei-Fei, "Deep Visual-Semantic Alignments" (2015).

        e_t = relu(W_e x_t + b_e)
        f_t = relu(e_t + W_f f_{t-1} + b_f)        g_t = relu(e_t + W_b g_{t+1} + b_b)
        s_t = relu(W_d (f_t + g_t) + b_d)

    Unlike in `nn.RNN(bidirectional=True)`, the directions share their input projection and their states are summed.
    The states have `hidden` units and s_t has `width`. `dropout` is not applied to the recurrent connections.
    """

    def __init__(self, embedding: nn.Embedding, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.hidden = embedding, hidden
        self.input_projection = nn.Linear(embedding.embedding_dim, hidden)
        self.forward_projection = nn.Linear(hidden, hidden)
        self.backward_projection = nn.Linear(hidden, hidden)
        self.output_projection = nn.Linear(hidden, width)
        self.dropout, self.trace = Dropout(dropout), Trace()
        # Biases or large recurrent weights make all initial word vectors similar, which training is slow to undo.
        for layer in (self.input_projection, self.forward_projection, self.backward_projection, self.output_projection):
            nn.init.zeros_(layer.bias)
        for layer in (self.forward_projection, self.backward_projection):
            layer.weight.data *= 0.1

    def forward(self, tokens: Tensor, packing: Packing) -> Tensor:
        """Return the word vectors [M, D] of the packed `tokens` [M]."""
        inputs = self.input_projection(self.dropout(self.embedding(tokens))).relu()
        forward_states = self._run_direction(self.forward_projection, inputs, packing, reverse=False)
        backward_states = self._run_direction(self.backward_projection, inputs, packing, reverse=True)
        return self.output_projection(self.dropout(forward_states + backward_states)).relu()

    def _run_direction(self, projection: nn.Linear, inputs: Tensor, packing: Packing, reverse: bool) -> Tensor:
        step = partial(apply_relu_cell, make_recurrent_linear(projection.weight, projection.bias))
        return self.trace(packing.scan(step, inputs, self.hidden, reverse), packing)
