"""The temporal convolution sentence encoder."""

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.nn.dropout import Dropout
from captioner.packing import Packing
from captioner.registry import register


@register("encoder", "convolution")
class TemporalConvolution(nn.Module):
    """Temporal convolution with max pooling, as reviewed by Langkvist, Karlsson and Loutfi (2014).

        c_t = relu(conv(x)_t)        s_t = W [c_t, max of c over the `pool` words centered on t]

    The convolution has `hidden` filters that span `window` words.
    """

    def __init__(
        self, embedding: nn.Embedding, width: int, hidden: int, window: int, pool: int, dropout: float
    ) -> None:
        super().__init__()
        if min(window, pool) < 1 or not window % 2 or not pool % 2:
            raise UserError(f"encoder.window and encoder.pool must be positive odd numbers; got {window} and {pool}.")
        self.embedding, self.dropout, self.pool = embedding, Dropout(dropout), pool
        self.convolution = nn.Conv1d(embedding.embedding_dim, hidden, window, padding="same", bias=False)
        self.output_projection = nn.Linear(2 * hidden, width, bias=False)

    def forward(self, tokens: Tensor, packing: Packing) -> Tensor:
        """Return the word vectors [M, D] of the packed `tokens` [M]."""
        indices = (packing.caption, packing.step)
        activations = self.convolution(packing.unpack(self.dropout(self.embedding(tokens))).mT).mT[indices].relu()
        pooled = nn.functional.max_pool1d(packing.unpack(activations).mT, self.pool, 1, self.pool // 2).mT[indices]
        return self.output_projection(self.dropout(torch.cat([activations, pooled], dim=1)))
