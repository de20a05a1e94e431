"""Sampling, with a temperature, top-k and a nucleus (Holtzman et al., 2020)."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioner.decoding.base import Decoded, Search, validate_search_width
from captioner.decoding.captured import run_search
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.registry import register
from captioner.structures import Regions
from captioner.text.vocabulary import END, PAD, START

_MAX_STATE_COPIES = 8  # of one image. With more samples than this, they share one copy as its beams


@register("decode", "sample")
class Sampling(Search):
    """Draws `samples` captions per image. `limits` are the options of `Search`.

    The logits are divided by `temperature`, then restricted to the `top_k` most probable tokens (0 for all), and then
    to the fewest of those whose probability reaches `top_p`. An image's random numbers are derived from `seed` and its
    own features, so they are the same in any batch or process. If `seed` is None, torch's global generator draws them.
    """

    def __init__(
        self,
        samples: int = 1,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = 0,
        **limits: Any,
    ) -> None:
        super().__init__(**limits)
        if samples < 1 or temperature <= 0 or top_k < 0 or not 0 < top_p <= 1 or (seed or 0) < 0:
            raise UserError(
                "Sampling needs samples and temperature above 0, top_p in (0, 1], and top_k and seed 0 or more; "
                f"got {samples=}, {temperature=}, {top_p=}, {top_k=} and {seed=}."
            )
        self.width = validate_search_width("The number of samples", samples)
        self.temperature, self.top_k, self.top_p, self.seed = temperature, top_k, top_p, seed

    def __call__(self, generator: Generator, regions: Regions, keep: int = 1) -> Decoded:
        loop = partial(self._iterate_search, type(regions))
        sampled = run_search(self, loop, generator, keep, *regions, self._draw_uniforms(regions))
        score = sampled.log_probability / (sampled.tokens != PAD).sum(-1) ** self.length_penalty
        by_image = (tensor.flatten(0, 1).unflatten(0, (-1, self.width)) for tensor in sampled._replace(score=score))
        return Decoded(*by_image).select_best(keep)

    def _iterate_search(
        self, regions_type: type[Regions], generator: Generator, keep: int, is_static: bool, *inputs: Tensor
    ) -> Iterator[tuple[Decoded, Tensor]]:
        """Implement `SearchLoop`, where `inputs` are a `regions_type`'s tensors and uniform numbers [B, K, T]."""
        regions, check_lengths = regions_type(*inputs[:-1]), self.list_check_lengths(inputs[0].device)
        image_count, device = len(regions.mask), regions.mask.device
        # Each group of samples has a copy of its image's state, and is removed from the batch once all have ended.
        group_size = self.width if self.width > _MAX_STATE_COPIES else 1
        group_count = image_count * self.width // group_size
        owner = torch.arange(group_count, device=device) * group_size // self.width
        sampled = self.make_empty_result(group_count, group_size, device)
        sampled.log_probability.zero_()
        uniforms = inputs[-1].view(group_count, group_size, -1)
        groups = torch.arange(group_count, device=device)  # indices of the unfinished groups
        state, tokens = generator.start(regions).keep(owner), torch.full((group_count, 1), START, device=device)
        is_unfinished = torch.ones(group_count, group_size, dtype=torch.bool, device=device)

        for position in range(self.max_length + 1):
            logits, state = generator.step(tokens, state)
            log_probabilities = logits.float().log_softmax(-1).expand(-1, group_size, -1)
            if position == 0:
                state = state.reorder_beams(torch.zeros_like(is_unfinished, dtype=torch.long))
            history = sampled.tokens[groups, :, :position]
            scores = self.mask_forbidden_tokens(log_probabilities / self.temperature, history)
            tokens = self._sample_tokens(scores, uniforms[groups, :, position, None])
            sampled.tokens[groups, :, position] = tokens.masked_fill(~is_unfinished, PAD)
            token_log_probabilities = log_probabilities.gather(-1, tokens[..., None])[..., 0]
            sampled.log_probability[groups] += token_log_probabilities.masked_fill(~is_unfinished, 0)
            is_unfinished = is_unfinished & (tokens != END)
            if position + 1 not in check_lengths:
                continue
            if is_static:
                yield sampled, is_unfinished
            elif len(active := is_unfinished.any(1).nonzero()[:, 0]) == 0:
                break
            elif len(active) < len(groups):
                groups, tokens, is_unfinished = groups[active], tokens[active], is_unfinished[active]
                state = state.keep(active)
        yield sampled, is_unfinished

    def _draw_uniforms(self, regions: Regions) -> Tensor:
        """Return random numbers [B, K, T] that are uniform in (0, 1]."""
        shape = (self.width, self.max_length + 1)
        if self.seed is None:
            return 1 - torch.rand(len(regions.mask), *shape, device=regions.mask.device)
        checksums = [zlib.crc32(row.tobytes()) for row in regions.features[:, 0].half().cpu().numpy()]
        uniforms = [np.random.RandomState([self.seed, checksum]).random_sample(shape) for checksum in checksums]
        return torch.from_numpy(1 - np.stack(uniforms)).float().to(regions.mask.device)

    def _sample_tokens(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        """Return tokens [B, K] by inverse transform sampling, which never selects a token of probability 0."""
        order = None
        if self.top_k or self.top_p < 1:
            scores, order = scores.topk(min(self.top_k or scores.shape[-1], scores.shape[-1]))
        cumulative = scores.softmax(-1).cumsum(-1)
        max_index = scores.shape[-1] - 1  # for NaN logits, searchsorted returns an index past it
        mass = cumulative[..., -1:].contiguous()
        if self.top_p < 1:  # the fewest tokens that reach top_p
            mass = cumulative.gather(-1, torch.searchsorted(cumulative, mass * self.top_p).clamp(max=max_index))
        indices = torch.searchsorted(cumulative, mass * uniforms).clamp(max=max_index)
        return (indices if order is None else order.gather(-1, indices))[..., 0]
