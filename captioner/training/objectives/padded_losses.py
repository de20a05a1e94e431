"""The objectives' losses in the padded layout, in which no shape depends on a value, for `CapturedLoss`."""

from torch import Tensor, nn

from captioner.alignment.aligner import Aligner
from captioner.generators.base import Generator
from captioner.nn.cross_entropy import compute_cross_entropy
from captioner.packing import PaddedPacking
from captioner.structures import Captions, PaddedCaptions, Regions
from captioner.text.vocabulary import END, PAD, START, UNKNOWN

_LENGTH_MULTIPLE = 4


def pad_length(tokens: Tensor) -> Tensor:
    """Return `tokens` [N, T] with T rounded up, so that a run needs few graphs."""
    return nn.functional.pad(tokens, (0, -tokens.shape[1] % _LENGTH_MULTIPLE), value=PAD)


def pad_captions(captions: Captions, image_count: int) -> Captions:
    """Return `captions` with T rounded up, and with empty captions of image 0 up to a multiple of `image_count`."""
    added_count = -len(captions.owner) % image_count
    tokens = nn.functional.pad(pad_length(captions.tokens), (0, 0, 0, added_count), value=PAD)
    return Captions(tokens, nn.functional.pad(captions.owner, (0, added_count)))


def sum_caption_losses(generator: Generator, *inputs: Tensor, label_smoothing: float) -> Tensor:
    """Return the cross-entropy summed over the real tokens.

    `inputs` are the tensors of `Regions` and of the `Captions` that the generator reads, then the targets [N, T].
    """
    features, boxes, region_mask, tokens, owner, targets = inputs
    logits = generator(Regions(features, boxes, region_mask), PaddedCaptions(tokens, owner))
    losses = compute_cross_entropy(logits, targets.flatten(), label_smoothing)
    return losses.masked_fill(targets.flatten() == PAD, 0).sum()


def compute_sample_losses(generator: Generator, regions: Regions, samples: Captions, max_length: int) -> Tensor:
    """Return the negative log-probability [M] of each token of `samples` under the distribution that sampled it."""
    logits = generator(regions, samples)
    caption_index, position = samples.get_token_indices()
    for special in (PAD, START, UNKNOWN):
        logits[:, special] = -1e4
    logits[:, END].masked_fill_(position == 0, -1e4)  # a sample has at least one word
    targets = samples.tokens[caption_index, position]
    is_sampled = (position < max_length) & (targets != PAD)  # an end token at the limit was forced
    return compute_cross_entropy(logits, targets, 0) * is_sampled


def sum_policy_losses(generator: Generator, *inputs: Tensor, max_length: int) -> Tensor:
    """Return the sum over samples of advantage times negative log-probability.

    `inputs` are the tensors of `Regions` and of the sampled `Captions`, then the advantages [N].
    """
    features, boxes, region_mask, tokens, owner, advantages = inputs
    losses = compute_sample_losses(
        generator, Regions(features, boxes, region_mask), PaddedCaptions(tokens, owner), max_length
    )
    return (losses.view(tokens.shape) * advantages[:, None]).sum()


def compute_ranking_loss(aligner: Aligner, *inputs: Tensor) -> Tensor:
    """Return the ranking loss of one process's batch. `inputs` are the tensors of `Regions` and of `Captions`."""
    features, boxes, region_mask, tokens, owner = inputs
    images = aligner.encode_images(Regions(features, boxes, region_mask))
    return aligner.loss(aligner(images, aligner.encode_sentences(tokens, packing_type=PaddedPacking)), owner)
