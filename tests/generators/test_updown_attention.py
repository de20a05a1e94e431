"""The attention weights of the Up-Down generator."""

import torch

from tests.runs import build_tiny_model, make_random_batch


def test_attention_covers_only_real_regions_and_matches_stepwise_decoding():
    generator, (regions, captions) = build_tiny_model("generator=updown").generator, make_random_batch(region_count=5)
    regions.mask[:, 4] = False
    weights = generator.attention(regions, captions)
    torch.testing.assert_close(weights[:, :4].sum(1), torch.ones(int(captions.mask.sum())))
    state = generator.step(torch.ones(4, 1, dtype=torch.long), generator.start(regions))[1]
    torch.testing.assert_close(state.per_beam["attention"][0, 0], weights[0])
