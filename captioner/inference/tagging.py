"""Image tags and joint representations from a Boltzmann machine, and the precision of the tags."""

from collections.abc import Iterable

import torch
from torch import Tensor

from captioner.boltzmann.base import BoltzmannMachine
from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.runtime.devices import inference_context
from captioner.structures import Regions

PRECISION_CUTOFF = 5
_BATCH_SIZE = 500


def get_boltzmann_machine(model: Model) -> BoltzmannMachine:
    """Return the Boltzmann machine of `model`. Raise `UserError` if it has none."""
    if model.boltzmann_machine is None:
        raise UserError("This run has no Boltzmann machine. Use one that was trained with experiment=dbm.")
    return model.boltzmann_machine


def predict_tags(machine: BoltzmannMachine, images: Iterable[Regions], count: int = 10) -> list[dict[str, float]]:
    """Return the `count` most probable content words of each image in the batches `images`, best first.

    An image's probabilities sum to 1 over all the content words.
    """
    if count < 1:
        raise UserError(f"count, the number of words, must be 1 or more; got {count}.")
    tags, words = [], machine.bags.words
    for regions in images:
        with inference_context(regions.mask.device, torch.float32):
            top = machine.infer_word_probabilities(regions).topk(min(count, len(words)))
        for indices, probabilities in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            tags.append({words[index]: probability for index, probability in zip(indices, probabilities, strict=True)})
    return tags


def compute_joint_activations(machine: BoltzmannMachine, images: Iterable[Regions]) -> Tensor:
    """Return each joint unit's activation probability [B, joint_width], on the CPU, given each of `images` alone."""
    activations = [torch.empty(0, machine.joint_width)]
    for regions in images:
        with inference_context(regions.mask.device, torch.float32):
            activations.append(machine.infer_joint_layer(regions).cpu())
    return torch.cat(activations)


def compute_precision(scores: Tensor, word_counts: Tensor) -> Tensor:
    """Return the fraction [B] of each image's five top words by `scores` [B, V] that occur in `word_counts` [B, V]."""
    return (word_counts.gather(1, scores.topk(min(PRECISION_CUTOFF, scores.shape[1])).indices) > 0).double().mean(1)


def evaluate_tagging(machine: BoltzmannMachine, split: EncodedSplit, device: torch.device) -> dict[str, float]:
    """Return the mean precision on `split` of the tags of `machine`, and of the most frequent training words."""
    model_precisions, baseline_precisions = [], []
    with inference_context(device, torch.float32):
        frequency_scores = -torch.arange(len(machine.bags.words), device=device)  # the words are sorted by frequency
        for start in range(0, len(split), _BATCH_SIZE):
            regions, captions = split.read_batch(range(len(split))[start : start + _BATCH_SIZE]).to(device)
            word_counts = machine.bags.count_per_image(captions, len(regions.mask))
            model_precisions.append(compute_precision(machine.infer_word_probabilities(regions), word_counts))
            baseline_precisions.append(compute_precision(frequency_scores.expand_as(word_counts), word_counts))
    return {
        f"tag_P@{PRECISION_CUTOFF}": float(torch.cat(model_precisions).mean()),
        f"frequent_P@{PRECISION_CUTOFF}": float(torch.cat(baseline_precisions).mean()),
    }
