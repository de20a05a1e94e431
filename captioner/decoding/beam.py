"""Batched beam search."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from captioner.decoding.base import Decoded, Search, validate_search_width
from captioner.decoding.captured import run_search
from captioner.generators.base import Generator
from captioner.registry import register
from captioner.structures import Regions
from captioner.text.vocabulary import END, PAD, START


@register("decode", "beam")
class BeamSearch(Search):
    """Keeps the most probable continuations of all beams at each step. `limits` are the options of `Search`.

    A finished beam is not replaced, so at most `beam_size` captions compete, and a beam of 1 is greedy decoding. An
    image is removed from the batch once no beam can still be among its `keep` best captions.
    """

    def __init__(self, beam_size: int = 3, **limits: Any) -> None:
        super().__init__(**limits)
        self.width = validate_search_width("decode.beam_size", beam_size)

    def __call__(self, generator: Generator, regions: Regions, keep: int = 1) -> Decoded:
        return run_search(self, partial(self._iterate_search, type(regions)), generator, keep, *regions)

    def _iterate_search(
        self, regions_type: type[Regions], generator: Generator, keep: int, is_static: bool, *inputs: Tensor
    ) -> Iterator[tuple[Decoded, Tensor]]:
        """Implement `SearchLoop`, where `inputs` are the tensors of a `regions_type`."""
        regions, check_lengths = regions_type(*inputs), self.list_check_lengths(inputs[0].device)
        image_count, device, max_steps = len(regions.mask), regions.mask.device, self.max_length + 1
        finished = self.make_empty_result(image_count, keep, device)
        images = torch.arange(image_count, device=device)  # indices of the unfinished images
        state = generator.start(regions)
        history = torch.full((image_count, 1, 1), START, device=device)  # [B, K, length]
        totals = torch.zeros(image_count, 1, device=device)  # [B, K] the beams' log-probabilities
        beam_counts = torch.full((image_count, 1), self.width, device=device)  # of the unfinished beams

        for length in range(1, max_steps + 1):
            logits, state = generator.step(history[..., -1], state)
            log_probabilities = self.mask_forbidden_tokens(logits.float().log_softmax(-1), history[..., 1:])
            candidates = log_probabilities.add_(totals[..., None]).flatten(1)
            totals, top_indices = candidates.topk(min(self.width, candidates.shape[1]))
            totals.masked_fill_(torch.arange(totals.shape[1], device=device) >= beam_counts, -math.inf)
            beams, tokens = top_indices // logits.shape[-1], top_indices % logits.shape[-1]
            history = torch.cat([history.take_along_dim(beams[..., None], dim=1), tokens[..., None]], dim=2)

            has_ended = (tokens == END) & (totals > -math.inf)
            ended_totals = totals.masked_fill(~has_ended, -math.inf)
            padded = torch.nn.functional.pad(history[..., 1:], (0, max_steps - length), value=PAD)
            _merge_results(finished, images, Decoded(padded, ended_totals, ended_totals / length**self.length_penalty))

            totals, beam_counts = totals.masked_fill(has_ended, -math.inf), beam_counts - has_ended.sum(1, keepdim=True)
            if length in check_lengths:
                # A total never increases, so a beam's score is bounded by its total at the maximum length.
                is_unfinished = totals.amax(1) / max_steps**self.length_penalty > finished.score[images, -1]
                if is_static:
                    yield finished, is_unfinished
                elif len(active := is_unfinished.nonzero()[:, 0]) == 0:
                    break
                elif len(active) < len(images):
                    images, history, totals, beam_counts, beams = (
                        tensor[active] for tensor in (images, history, totals, beam_counts, beams)
                    )
                    state = state.keep(active)
            state = state.reorder_beams(beams)
        yield finished, is_unfinished


def _merge_results(finished: Decoded, images: Tensor, ended: Decoded) -> None:
    """Update the rows `images` of `finished`, in place, to the best of their captions and those of `ended`."""
    merged = Decoded(*(torch.cat([old[images], new], dim=1) for old, new in zip(finished, ended, strict=True)))
    for tensor, best in zip(finished, merged.select_best(finished.score.shape[1]), strict=True):
        tensor[images] = best
