"""The log-bilinear models of Kiros, Salakhutdinov and Zemel, "Multimodal Neural Language Models" (2014)."""

from typing import Any

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.generators.base import Generator, State, previous_tokens
from captioner.generators.layers import Readout, compute_log_frequencies
from captioner.nn.dropout import Dropout
from captioner.projections.linear import RegionProjection
from captioner.registry import register
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import START, Vocabulary


class LogBilinear(Generator):
    """Predicts the next word's vector r from the vectors of the last `context` words, padded on the left with START.

    A word's vector has `word_width` entries, and r has `output_width`. A subclass defines `encode_image` and
    `compute_logits`.
    """

    reads_boxes = False

    def __init__(self, word_width: int, output_width: int, context: int, dropout: float) -> None:
        super().__init__()
        if context < 1:
            raise UserError(f"generator.context must be a word count of 1 or more; got {context}.")
        self.context, self.dropout = context, Dropout(dropout)
        # The matrices C_i, concatenated with the oldest word's first.
        self.context_projection = nn.Linear(context * word_width, output_width, bias=False)

    def encode_image(self, regions: Regions) -> dict[str, Tensor]:
        """Return the conditioning tensors [B, ...] of `regions`, by name."""
        return {}

    def compute_logits(self, predicted: Tensor, image: dict[str, Tensor]) -> Tensor:
        """Return the logits [..., V] from `predicted`, the context's term of r, and the tensors of `encode_image`."""
        raise NotImplementedError

    def start(self, regions: Regions) -> State:
        window = torch.full((len(regions.mask), 1, self.context), START, device=regions.mask.device)
        return State({name: tensor[:, None] for name, tensor in self.encode_image(regions).items()}, {"window": window})

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        window = torch.cat([state.per_beam["window"][..., 1:], tokens[..., None]], dim=-1)
        return self._predict_from_window(window, state.per_image), State(state.per_image, {"window": window})

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        caption, position = captions.get_token_indices()
        inputs = nn.functional.pad(previous_tokens(captions.tokens), (self.context - 1, 0), value=START)
        image = {
            name: tensor.index_select(0, captions.owner[caption]) for name, tensor in self.encode_image(regions).items()
        }
        return self._predict_from_window(inputs.unfold(1, self.context, 1)[caption, position], image)

    def _predict_from_window(self, window: Tensor, image: dict[str, Tensor]) -> Tensor:
        context_vectors = nn.functional.embedding(window, self.get_word_vectors()).flatten(-2)
        return self.compute_logits(self.context_projection(context_vectors), image)


@register("generator", "lbl")
class LBL(LogBilinear):
    """The log-bilinear language model of Mnih and Hinton (2007), which ignores the image.

        r = sum_i C_i R[w_i],    logits = R r + b

    b starts at the log word frequencies, and r has dropout. In the paper r is as wide as a word's vector; if `hidden`
    is another width, an additional matrix projects r to the word width.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        hidden: int,
        context: int,
        dropout: float,
    ) -> None:
        super().__init__(embedding.embedding_dim, hidden, context, dropout)
        self.embedding, self.readout = embedding, Readout(hidden, embedding, tie=True)

    def initialize_parameters(self, token_counts: Tensor) -> None:
        self.readout.bias.data.copy_(compute_log_frequencies(token_counts))

    def compute_logits(self, predicted: Tensor, image: dict[str, Tensor]) -> Tensor:
        return self.readout(self.dropout(predicted))


@register("generator", "mlbl_b")
class BiasedLBL(LBL):
    """MLBL-B: r = sum_i C_i R[w_i] + C_m x,    logits = R r + b.    x is the projected image."""

    def __init__(self, projection: RegionProjection, hidden: int, **options: Any) -> None:
        super().__init__(projection=projection, hidden=hidden, **options)
        self.projection, self.image_projection = projection, nn.Linear(projection.width, hidden, bias=False)

    def encode_image(self, regions: Regions) -> dict[str, Tensor]:
        return {"bias": self.image_projection(self.projection.whole(regions))}

    def compute_logits(self, predicted: Tensor, image: dict[str, Tensor]) -> Tensor:
        return super().compute_logits(predicted + image["bias"], image)


@register("generator", "mlbl_f")
class FactoredLBL(LogBilinear):
    """MLBL-F, in which the image gates `hidden` factors of the embedding.

        E = W_fr^T W_fh                  r = sum_i C_i E[:, w_i] + C_m x
        f = (W_fr r) * (W_fx x + g)      logits = W_fh^T f + b

    The paper has no bias g. The gate is initialized to ones, so training starts from MLBL-B. f has dropout. `embedding`
    only initializes the factors, so it is not shared with an aligner during training.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        hidden: int,
        context: int,
        dropout: float,
    ) -> None:
        vocabulary_size, width = embedding.weight.shape
        super().__init__(width, width, context, dropout)
        self.projection = projection
        self._initial_embedding = [embedding]  # in a list, so that it is not registered as a submodule
        self.image_projection = nn.Linear(projection.width, width, bias=False)
        self.gate_projection = nn.Linear(projection.width, hidden)
        self.factor_projection = nn.Linear(width, hidden, bias=False)  # W_fr
        self.output_projection = nn.Linear(hidden, vocabulary_size)  # W_fh^T and b
        nn.init.zeros_(self.gate_projection.weight)
        nn.init.ones_(self.gate_projection.bias)
        for weight in (self.factor_projection.weight, self.output_projection.weight):
            weight.requires_grad_(embedding.weight.requires_grad)

    def initialize_parameters(self, token_counts: Tensor) -> None:
        """Initialize E to the best low-rank approximation of the word vectors, and b to the log frequencies.

        With the word vectors as U S V^T, W_fh^T = U S and W_fr = V^T. Factors beyond their rank get zeros in W_fh.
        """
        u, s, vt = torch.linalg.svd(self._initial_embedding[0].weight.data.double(), full_matrices=False)
        rank = min(len(s), self.factor_projection.out_features)
        self.output_projection.weight.data.zero_()[:, :rank] = (u * s)[:, :rank]
        self.factor_projection.weight.data[:rank] = vt[:rank]
        self.output_projection.bias.data.copy_(compute_log_frequencies(token_counts))

    def get_word_vectors(self) -> Tensor:
        return self.output_projection.weight @ self.factor_projection.weight

    def encode_image(self, regions: Regions) -> dict[str, Tensor]:
        image = self.projection.whole(regions)
        return {"bias": self.image_projection(image), "gate": self.gate_projection(image)}

    def compute_logits(self, predicted: Tensor, image: dict[str, Tensor]) -> Tensor:
        return self.output_projection(self.dropout(self.factor_projection(predicted + image["bias"]) * image["gate"]))
