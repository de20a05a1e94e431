"""A generator's uncertainty about each word, and the calibration of its confidence."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from captioner.data.batching import pad_token_ids
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.generators.ensemble import iterate_weighted_members
from captioner.runtime.devices import inference_context
from captioner.structures import Batch, Captions, Regions
from captioner.text.vocabulary import Vocabulary, split_words

BIN_COUNT = 15
_CAPTION_BATCH_SIZE = 100


class WordUncertainty(TypedDict):
    """The data (aleatoric) and model (epistemic) uncertainty of one word, in nats."""

    word: str
    data: float
    model: float


class Uncertainty(TypedDict):
    """The uncertainty of a caption. `data` and `model` are the means over `words`, in nats per word."""

    data: float
    model: float
    words: list[WordUncertainty]


def compute_caption_uncertainty(
    generator: Generator, vocabulary: Vocabulary, regions: Regions, captions: Sequence[str]
) -> list[Uncertainty]:
    """Decompose the predictive entropy at each word of `captions`, which has one caption for each image in `regions`.

    `data` is the mean of the ensemble members' own entropies, which is high if many words are plausible. `model` is
    the remainder: the mutual information between the word and the member, which is high if the members disagree, and
    0 if `generator` is not an ensemble. A word of several tokens has their sum. `generator` must be in eval mode.
    """
    if len(captions) != len(regions.mask):
        raise UserError(f"captions must have one for each of the {len(regions.mask)} images; got {len(captions)}.")
    device = next(generator.parameters()).device
    results = []
    for start in range(0, len(captions), _CAPTION_BATCH_SIZE):
        chunk = slice(start, start + _CAPTION_BATCH_SIZE)
        token_ids = [vocabulary.encode_text(caption) for caption in captions[chunk]]
        batch = Batch(regions.select(chunk), Captions(pad_token_ids(token_ids), torch.arange(len(token_ids))))
        with inference_context(device, torch.float32):
            per_caption = _decompose_entropy(generator, batch.to(device)).cpu().split([len(ids) for ids in token_ids])
        results += [
            _sum_by_word(text, values, vocabulary) for text, values in zip(captions[chunk], per_caption, strict=True)
        ]
    return results


def _decompose_entropy(generator: Generator, batch: Batch) -> Tensor:
    """Return each token's expected entropy and mutual information, as [M, 2]."""
    mean_probabilities, expected_entropy = torch.tensor(0.0), torch.tensor(0.0)
    for weight, member in iterate_weighted_members(generator):
        probabilities = member(*batch).float().softmax(-1)
        mean_probabilities = mean_probabilities + weight * probabilities
        expected_entropy = expected_entropy + weight * _compute_entropy(probabilities)
    mutual_information = (_compute_entropy(mean_probabilities) - expected_entropy).clamp(min=0)
    return torch.stack([expected_entropy, mutual_information], dim=1)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log_().mul_(probabilities).sum(-1)


def _sum_by_word(caption: str, token_values: Tensor, vocabulary: Vocabulary) -> Uncertainty:
    """Sum `token_values` [T, 2] over the tokens of each word of `caption`. Punctuation and END belong to no word."""
    words, word_indices = split_words(caption), torch.tensor([*vocabulary.assign_words(caption), -1])
    sums = [token_values[word_indices == index].sum(0).tolist() for index in range(len(words))]
    mean_data, mean_model = (sum(pair[column] for pair in sums) / max(1, len(sums)) for column in (0, 1))
    per_word = [
        WordUncertainty(word=word, data=data, model=model) for word, (data, model) in zip(words, sums, strict=True)
    ]
    return Uncertainty(data=mean_data, model=mean_model, words=per_word)


def compute_confidence_bins(generator: Generator, batch: Batch) -> Tensor:
    """Return statistics [2, BIN_COUNT] of the next-token predictions on `batch`, which can be summed over batches.

    Row 0 counts the predictions in each confidence bin. Row 1 is the sum of their confidences minus the number correct.
    """
    device = next(generator.parameters()).device
    regions, captions = batch.to(device)
    with inference_context(device, torch.float32):
        confidence, predicted_ids = generator(regions, captions).float().softmax(-1).max(-1)
    overconfidence = (confidence.double() - (predicted_ids == captions.tokens[captions.mask]).double()).cpu()
    bin_indices = (confidence.cpu() * BIN_COUNT).long().clamp(0, BIN_COUNT - 1)
    weight_rows = (torch.ones_like(overconfidence), overconfidence)
    return torch.stack([bin_indices.bincount(weights, BIN_COUNT) for weights in weight_rows])


def compute_calibration_error(bins: Sequence[Tensor]) -> float:
    """Return the expected calibration error (Guo et al., 2017) from each batch's `compute_confidence_bins`.

    It is the absolute difference between confidence and accuracy in a bin, averaged with the bins' counts as weights.
    """
    counts, overconfidence = torch.stack(list(bins)).sum(0)
    return float(overconfidence.abs().sum() / counts.sum())
