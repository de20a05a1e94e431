"""The packed layout of a batch's tokens: without padding, in the order in which a recurrent network reads them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from captioner.structures import Captions, PaddedCaptions

Cell = Callable[..., Sequence[Tensor]]  # `cell(step_inputs, *state)` returns the next state


class Packing:
    """The layout of torch's `PackedSequence` for `mask` [N, T]: all first tokens, then all second tokens, and so on.

    Captions are sorted longest first, so those that are still active at step t are the first `sizes[t]`. Construction
    costs one transfer from the device, and no method synchronizes with it afterwards.
    """

    lengths: Tensor  # [N] the token count of each caption
    sizes: list[int]  # the number of active captions at each step
    step: Tensor  # [M] the position of each packed token in its caption
    caption: Tensor  # [M] the index of each packed token's caption

    def __init__(self, mask: Tensor) -> None:
        self.lengths = mask.sum(1)
        lengths, order = self.lengths.cpu().sort(descending=True, stable=True)
        is_active = torch.arange(mask.shape[1])[:, None] < lengths  # [T, N]
        step, sorted_index = is_active.nonzero().unbind(1)
        self.sizes = [size for size in is_active.sum(1).tolist() if size]
        self.step, self.caption = step.to(mask.device), order[sorted_index].to(mask.device)
        self._flat_indices = self.caption * mask.shape[1] + self.step

    def zero_padding(self, packed: Tensor) -> Tensor:
        """Return `packed` [M, ...] with zeros in the rows of padding, of which this layout has none."""
        return packed

    def pack(self, padded: Tensor) -> Tensor:
        """Return the entries [M, ...] of `padded` [N, T, ...] in packed order."""
        return padded.flatten(0, 1).index_select(0, self._flat_indices)

    def unpack(self, packed: Tensor) -> Tensor:
        """Return `packed` [M, ...] as [N, T, ...], padded with zeros. T is the longest caption's length."""
        padded = packed.new_zeros(len(self.lengths), len(self.sizes), *packed.shape[1:])
        return padded.index_put((self.caption, self.step), self.zero_padding(packed))

    def order_by_caption(self, packed: Tensor) -> Tensor:
        """Return the rows of `packed` [M, ...] in the order of `padded[mask]`."""
        return packed.index_select(0, self._flat_indices.argsort())

    def sum(self, packed: Tensor) -> Tensor:
        """Return the sum [N, ...] of `packed` [M, ...] over each caption's tokens."""
        totals = packed.new_zeros(len(self.lengths), *packed.shape[1:])
        return totals.index_add(0, self.caption, self.zero_padding(packed))

    def get_adjacent_pairs(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of `packed` [M, ...] at steps t - 1 and t of the same caption, as [M - N, ...] each."""
        caption_count = self.sizes[0]
        offsets = self.step.new_tensor(self.sizes)[self.step[caption_count:] - 1]
        previous_rows = torch.arange(caption_count, len(packed), device=offsets.device) - offsets
        return packed.index_select(0, previous_rows), packed[caption_count:]

    def unroll(self, cell: Cell, inputs: Tensor, initial_state: Sequence[Tensor], reverse: bool = False) -> Tensor:
        """Run `state = cell(input, *state)` along each caption of `inputs` [M, ...], from its end if `reverse`.

        The tensors of `initial_state` are [N, ...], in the order of `caption[:N]`: longest first. Return the first
        tensor of the state after each token, [M, ...].
        """
        steps = inputs.split(self.sizes)
        state = [tensor[:0] for tensor in initial_state] if reverse else initial_state
        outputs = []
        for step_inputs in reversed(steps) if reverse else steps:
            row_count, state_row_count = len(step_inputs), len(state[0])
            if row_count < state_row_count:
                state = [tensor[:row_count] for tensor in state]
            elif row_count > state_row_count:
                state = [
                    torch.cat([tensor, initial[state_row_count:row_count]])
                    for tensor, initial in zip(state, initial_state, strict=True)
                ]
            state = cell(step_inputs, *state)
            outputs.append(state[0])
        return torch.cat(outputs[::-1] if reverse else outputs)

    def scan(self, cell: Cell, inputs: Tensor, width: int, reverse: bool = False, state_count: int = 1) -> Tensor:
        """Return the result [M, `width`] of `unroll` from a state of `state_count` tensors of zeros."""
        return self.unroll(cell, inputs, [inputs.new_zeros(self.sizes[0], width)] * state_count, reverse)


class PaddedPacking(Packing):
    """The same interface with the padding left in: M is T * N, and nothing is read from the device."""

    def __init__(self, mask: Tensor) -> None:
        caption_count, length = mask.shape
        rows = torch.arange(mask.numel(), device=mask.device)
        self.lengths, self.sizes = mask.sum(1), [caption_count] * length
        self.step, self.caption = rows // caption_count, rows % caption_count
        self._flat_indices = self.caption * length + self.step
        self._is_padding = ~mask.T.flatten()

    def zero_padding(self, packed: Tensor) -> Tensor:
        return packed.masked_fill(self._is_padding.view(-1, *[1] * (packed.ndim - 1)), 0)

    def unroll(self, cell: Cell, inputs: Tensor, initial_state: Sequence[Tensor], reverse: bool = False) -> Tensor:
        if not reverse:
            return super().unroll(cell, inputs, initial_state)
        padding_masks = list(self._is_padding[:, None].split(self.sizes))

        def skip_padding(step_inputs: Tensor, *state: Tensor) -> list[Tensor]:
            is_padding = padding_masks.pop()
            return [torch.where(is_padding, *pair) for pair in zip(state, cell(step_inputs, *state), strict=True)]

        return super().unroll(skip_padding, inputs, initial_state, reverse)


def build_packing(captions: Captions) -> Packing:
    """Return the packing of `captions.mask` in the layout of `captions`."""
    return (PaddedPacking if isinstance(captions, PaddedCaptions) else Packing)(captions.mask)


class Trace(nn.Module):
    """An identity layer that exposes a recurrent network's packed hidden `states` [M, D] to forward hooks."""

    def forward(self, states: Tensor, packing: Packing) -> Tensor:
        return states
