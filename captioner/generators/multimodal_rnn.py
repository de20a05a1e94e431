"""The multimodal RNN of Karpathy and Fei-Fei, "Deep Visual-Semantic Alignments" (2015)."""

from functools import partial

from torch import Tensor, nn

from captioner.errors import UserError
from captioner.generators.base import Generator, State, previous_tokens
from captioner.generators.layers import compute_log_frequencies
from captioner.nn.dropout import Dropout
from captioner.nn.recurrence import apply_relu_cell, make_recurrent_linear
from captioner.packing import Trace, build_packing
from captioner.projections.linear import RegionProjection
from captioner.registry import register
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import START, Vocabulary


@register("generator", "multimodal_rnn")
class MultimodalRNN(Generator):
    """A plain RNN of width `hidden`, conditioned on the whole image.

        h_t = relu(W_hx x_t + W_hh h_{t-1} + b_h + [t = 1] W_hi v_0),    h_0 = 0
        y_t = softmax(W_oh h_t + b_o)

    v_0 is the projected image, so W_hi and the projection together are the paper's one matrix. b_o starts at the log
    word frequencies. The 2014 report's options: `image_every_step` drops the [t = 1], and `start_word` makes x_1 that
    word's vector instead of one of its own.
    """

    reads_boxes = False

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding: nn.Embedding,
        projection: RegionProjection,
        hidden: int,
        dropout: float,
        image_every_step: bool,
        start_word: str | None,
    ) -> None:
        super().__init__()
        if start_word is not None and start_word not in vocabulary:
            raise UserError(f"generator.start_word '{start_word}' is not in the vocabulary. Choose a common word.")
        self.start_token = START if start_word is None else vocabulary.encode([start_word])[0]
        self.embedding, self.projection = embedding, projection
        self.hidden, self.image_every_step = hidden, image_every_step
        self.input_projection = nn.Linear(embedding.embedding_dim, hidden)
        self.image_projection = nn.Linear(projection.width, hidden, bias=False)
        self.recurrent_projection = nn.Linear(hidden, hidden, bias=False)
        self.output_projection = nn.Linear(hidden, len(vocabulary))
        self.dropout, self.trace = Dropout(dropout), Trace()

    def initialize_parameters(self, token_counts: Tensor) -> None:
        self.output_projection.bias.data.copy_(compute_log_frequencies(token_counts))

    def start(self, regions: Regions) -> State:
        image = self._project_image(regions)[:, None]
        return State({"image": image}, {"hidden": image.new_zeros(image.shape)})

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        inputs = self._project_inputs(tokens, state.per_image["image"])
        (hidden,) = apply_relu_cell(self.recurrent_projection, inputs, state.per_beam["hidden"])
        return self.output_projection(self.dropout(hidden)), State(state.per_image, {"hidden": hidden})

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        packing = build_packing(captions)
        image = self._project_image(regions).index_select(0, captions.owner[packing.caption])
        inputs = self._project_inputs(packing.pack(previous_tokens(captions.tokens)), image)
        cell = partial(apply_relu_cell, make_recurrent_linear(self.recurrent_projection.weight))
        hidden = self.trace(packing.scan(cell, inputs, self.hidden), packing)
        return self.output_projection(self.dropout(packing.order_by_caption(hidden)))

    def _project_image(self, regions: Regions) -> Tensor:
        return self.image_projection(self.projection.whole(regions))

    def _project_inputs(self, tokens: Tensor, image: Tensor) -> Tensor:
        is_start = tokens == START
        word_inputs = self.input_projection(
            self.dropout(self.embedding(tokens.masked_fill(is_start, self.start_token)))
        )
        return word_inputs + (image if self.image_every_step else image * is_start[..., None])
