import pytest
import torch

from captioner.generators.base import previous_tokens
from captioner.generators.prefixes import Prefixes
from captioner.structures import Captions
from tests.runs import build_tiny_model, make_random_batch


def make_overlapping_batch(seed):
    """Return a batch of two words, so with shared prefixes and duplicates. It is shuffled; image 0 has no caption."""
    regions, (tokens, owner) = make_random_batch(word_count=2, seed=seed, max_captions=9)
    order = torch.randperm(len(owner))
    return regions, Captions(torch.nn.functional.pad(tokens[order], (0, 2)), owner[order].clamp(min=1))


@pytest.mark.parametrize("seed", range(5))
def test_each_distinct_prefix_occurs_once(seed):
    _, captions = make_overlapping_batch(seed)
    prefixes, inputs = Prefixes(captions), previous_tokens(captions.tokens).tolist()
    level, sequences = [(image,) for image in range(4)], []
    for parents, tokens in zip(
        prefixes.parent.split(prefixes.sizes), prefixes.token.split(prefixes.sizes), strict=True
    ):
        level = [(*level[parent], token) for parent, token in zip(parents, tokens.tolist(), strict=True)]
        sequences += level
    expected = [(int(captions.owner[n]), *inputs[n][: t + 1]) for n, t in captions.mask.nonzero().tolist()]
    assert [sequences[index] for index in prefixes.token_prefixes] == expected
    assert len(sequences) == len(set(expected)) < len(expected)


@pytest.mark.parametrize("name", ["updown", "transformer", "pretrained_lm"])
@pytest.mark.parametrize("seed", range(2))
def test_sharing_changes_neither_logits_nor_gradients(name, seed):
    generator, (regions, captions) = build_tiny_model(f"generator={name}").generator, make_overlapping_batch(seed)
    weights = [weight for weight in generator.parameters() if weight.requires_grad]

    def compute_logits_and_gradients(*batch):
        logits = generator(*batch)
        return logits, torch.autograd.grad(logits.logsumexp(1).mean(), weights, allow_unused=True)

    unshared = regions.select(captions.owner), captions._replace(owner=torch.arange(len(captions.owner)))
    torch.testing.assert_close(
        compute_logits_and_gradients(regions, captions), compute_logits_and_gradients(*unshared), atol=1e-4, rtol=1e-4
    )
