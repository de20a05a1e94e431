"""The interface of a caption generator. Searches are implemented outside it, in `captioner.decoding`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import START


class State(NamedTuple):
    """The tensors that a generator carries between steps. A search indexes them without interpreting them."""

    per_image: dict[str, Tensor]  # each [B, ...]; shared by an image's beams, and never copied for them
    per_beam: dict[str, Tensor]  # each [B, K, ...]

    def reorder_beams(self, beams: Tensor) -> "State":
        """Return the state in which beam k of image b continues the current beam `beams[b, k]`."""
        images = torch.arange(len(beams), device=beams.device)[:, None]

        def select_beams(tensor: Tensor) -> Tensor:
            # index_select copies whole rows at a time, which indexing by two tensors does not.
            rows = (images * tensor.shape[1] + beams).flatten()
            return tensor.flatten(0, 1).index_select(0, rows).unflatten(0, beams.shape)

        return State(self.per_image, {name: select_beams(tensor) for name, tensor in self.per_beam.items()})

    def keep(self, images: Tensor) -> "State":
        """Return the state of the images at the indices `images`, which may repeat."""
        return State(*({name: tensor.index_select(0, images) for name, tensor in group.items()} for group in self))


class Generator(nn.Module):
    """An autoregressive model of a caption, conditioned on an image's regions."""

    reads_boxes = True  # False if it reads only the whole image, so that captioning a new image needs no detector

    def start(self, regions: Regions) -> State:
        """Return the state before any token, with one beam for each image of `regions`."""
        raise NotImplementedError

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the logits [B, K, V] that follow `tokens` [B, K], and the next state. The first tokens are START."""
        raise NotImplementedError

    def forward(self, regions: Regions, captions: Captions) -> Tensor:
        """Return the teacher-forced logits [M, V] for `captions.tokens[captions.mask]`."""
        raise NotImplementedError

    def initialize_parameters(self, token_counts: Tensor) -> None:
        """Initialize the parameters of a new run, given the training captions' `token_counts` [V]. Optional."""

    def get_word_vectors(self) -> Tensor:
        """Return the learned vector [V, D] of each token. Raise `UserError` if the generator has no embedding."""
        embedding = getattr(self, "embedding", None)
        if embedding is None:
            raise UserError(
                f"This generator ({type(self).__name__}) has no word embedding of its own. "
                "Use a single run of another kind."
            )
        return embedding.weight


def previous_tokens(tokens: Tensor) -> Tensor:
    """Return the decoder inputs [N, T] for the targets `tokens` [N, T]: START, then `tokens` shifted right."""
    return nn.functional.pad(tokens[:, :-1], (1, 0), value=START)
