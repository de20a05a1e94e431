"""Computes BLEU, ROUGE-L and CIDEr-D together, from raw text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from captioner.errors import UserError, format_list
from captioner.metrics.base import Floats
from captioner.metrics.bleu import Bleu
from captioner.metrics.cider import CiderD
from captioner.metrics.references import References
from captioner.metrics.resampling import (
    RESAMPLES,
    Difference,
    Interval,
    Statistics,
    compute_bootstrap_intervals,
    compute_corpus_scores,
    run_paired_test,
)
from captioner.metrics.rouge import RougeL
from captioner.text.tokenizer import tokenize

# A mapping's key type is invariant, so `int | str` would reject a `dict[int, str]`.
ImageKey = Any

MIN_RELIABLE_IMAGE_COUNT = 100


class CaptionScorer:
    """Scores one caption per image against `references`, which maps each image id to its raw reference captions.

    The references are tokenized and counted once. Each method's predictions must have exactly their image ids.

    Attributes:
        ids: The image ids, in the order of `references`.
        signature: The tokenizer, the numbers of images and references, and each metric's settings.
        notes: Warnings about properties of the references that distort the scores.
    """

    def __init__(self, references: Mapping[ImageKey, Sequence[str]]) -> None:
        if not references:
            raise UserError("There are no images to score. Choose a split that has captioned images.")
        if unreferenced_ids := [image_id for image_id, captions in references.items() if not captions]:
            raise UserError(
                f"These images have no reference caption. Add one, or remove them:\n{format_list(unreferenced_ids)}"
            )
        if any(isinstance(captions, str) for captions in references.values()):
            raise TypeError("Each value of `references` must be a list of strings; got a single string.")
        self.ids: list[int | str] = list(references)
        self.references = References([[tokenize(text) for text in texts] for texts in references.values()])
        self.metrics = [metric_class(self.references) for metric_class in (Bleu, RougeL, CiderD)]
        self.signature = self._format_signature()
        self.notes = self._collect_notes()

    def score(self, predictions: Mapping[ImageKey, str]) -> dict[str, float]:
        """Return the corpus scores of `predictions`, on coco-caption's scale."""
        return compute_corpus_scores(self._compute_statistics(predictions))

    def per_image(self, predictions: Mapping[ImageKey, str]) -> dict[str, Floats]:
        """Return, by score name, the scores of the individual `predictions` in the order of `ids`."""
        statistics = self._compute_statistics(predictions)
        return {name: scores for metric, rows in statistics.items() for name, scores in metric.per_image(rows).items()}

    def intervals(
        self, predictions: Mapping[ImageKey, str], resamples: int = RESAMPLES, seed: int = 0
    ) -> dict[str, Interval]:
        """Return each score's 95% bootstrap interval over images. CIDEr keeps the full set's document frequencies."""
        return compute_bootstrap_intervals(self._compute_statistics(predictions), resamples, seed)

    def compare(
        self, a: Mapping[ImageKey, str], b: Mapping[ImageKey, str], resamples: int = RESAMPLES, seed: int = 0
    ) -> dict[str, Difference]:
        """Return a paired test of the difference b - a in each score, for the predictions `a` and `b`."""
        return run_paired_test(self._compute_statistics(a), self._compute_statistics(b), resamples, seed)

    def _compute_statistics(self, predictions: Mapping[ImageKey, str]) -> Statistics:
        check_same_images(predictions, self.ids)
        comparison = self.references.compare([tokenize(predictions[image_id]) for image_id in self.ids])
        return {metric: metric.statistics(comparison) for metric in self.metrics}

    def _format_signature(self) -> str:
        min_count, max_count = self.references.references_per_image.min(), self.references.references_per_image.max()
        count_range = f"{min_count}-{max_count}" if max_count > min_count else f"{min_count}"
        fields = ["tok:coco-ptb", f"images:{len(self.ids)}", f"refs:{count_range}"]
        return "|".join([*fields, *(metric.signature for metric in self.metrics)])

    def _collect_notes(self) -> list[str]:
        notes = []
        reason = "it weights n-grams by their inverse document frequency among the scored images"
        if len(self.ids) == 1:
            notes.append(f"CIDEr is always 0 for one image: {reason}.")
        elif len(self.ids) < MIN_RELIABLE_IMAGE_COUNT:
            notes.append(f"{len(self.ids)} images are too few for CIDEr to be reliable: {reason}.")
        if empty_count := int((self.references.lengths == 0).sum()):
            notes.append(f"Reference captions with no words: {empty_count}. They still count, which lowers CIDEr.")
        return notes


def check_same_images(prediction_ids: Iterable[ImageKey], reference_ids: Iterable[ImageKey]) -> None:
    """Raise ValueError unless `prediction_ids` and `reference_ids` are equal as sets."""
    if unmatched_ids := sorted(map(repr, set(prediction_ids) ^ set(reference_ids))):
        raise ValueError(f"These images have a prediction or references, but not both:\n{format_list(unmatched_ids)}")
