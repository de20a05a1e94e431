"""Grounding and region caption metrics, with their controls. Confidence intervals resample whole images."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from captioner.grounding.boxes import Box, compute_overlaps
from captioner.grounding.ground_truth import GroundTruthImage
from captioner.grounding.phrases import SentenceAlignment
from captioner.metrics.base import Floats, Metric
from captioner.metrics.cider import CiderD
from captioner.metrics.references import Comparison, References
from captioner.metrics.resampling import RESAMPLES, Interval, compute_bootstrap_intervals, compute_corpus_scores
from captioner.text.tokenizer import tokenize

Outcomes = Mapping[str, Sequence[float]]  # maps a metric name to one image's value for each phrase, word or box

_CONSTANT_CANDIDATE_COUNT = 300  # the number of most frequent reference phrases tried as the constant caption
_SHUFFLE_COUNT = 20


def compute_grounding_outcomes(
    image: GroundTruthImage,
    boxes: Sequence[Box],
    alignments: Sequence[SentenceAlignment],
    control_regions: Sequence[int],
) -> Outcomes:
    """Return the pointing and recall outcomes of each phrase of `image`, for the model and for each control.

    `boxes` has the image's real regions, and `alignments` has the alignment of each of its sentences.
    `control_regions` has the indices of the regions that the phrases of another image select in this one.
    """
    proposals, outcomes = torch.tensor(boxes), defaultdict(list)
    for index, (sentence, start, end, target_boxes) in enumerate(image.phrases):
        pointing_hits, recall_hits = _match_boxes(proposals, torch.tensor(target_boxes, dtype=torch.float32))
        region_by_suffix = {
            "": alignments[sentence].find_best_region(start, end),
            "_whole_image": 0,  # for pointing, this is the image center baseline
            "_top_detection": min(1, len(boxes) - 1),
            "_other_sentence": control_regions[index % len(control_regions)],
        }
        for metric_name, hits in (("pointing", pointing_hits), ("recall", recall_hits)):
            for suffix, region in region_by_suffix.items():
                outcomes[metric_name + suffix].append(hits[region])
            outcomes[f"{metric_name}_ceiling"].append(any(hits))
        outcomes["word_pointing"] += [pointing_hits[region] for region in alignments[sentence].path[start:end]]
    return {name.replace("pointing_whole_image", "pointing_centre"): values for name, values in outcomes.items()}


def _match_boxes(proposals: Tensor, targets: Tensor) -> tuple[list[bool], list[bool]]:
    """Return whether each of `proposals` has its center in any of `targets`, and whether it has IoU >= 0.5 with any."""
    centers = (proposals[:, None, :2] + proposals[:, None, 2:]) / 2
    is_inside = ((targets[:, :2] <= centers) & (centers <= targets[:, 2:])).all(-1)
    return is_inside.any(1).tolist(), (compute_overlaps(proposals, targets)[0] >= 0.5).any(1).tolist()


def get_box_references(image: GroundTruthImage) -> dict[Box, list[str]]:
    """Return each ground-truth box of `image` with the text of the phrases that refer to only that box."""
    references = defaultdict(list)
    for phrase in image.phrases:
        if len(phrase.boxes) == 1:
            references[phrase.boxes[0]].append(image.get_phrase_text(phrase))
    return references


def compute_caption_outcomes(
    references: Sequence[Sequence[Sequence[str]]], captions: Mapping[str, Sequence[str]]
) -> tuple[list[Outcomes], str]:
    """Return each image's CIDEr-D for each of its boxes, and the best constant caption, selected on the same boxes.

    `references` is indexed by image, then box. `captions` maps "region_CIDEr", and the name of any other control, to a
    flat list with a caption for each box. The constant and shuffled controls are added here.
    """
    box_references = References([[tokenize(text) for text in box] for image in references for box in image])
    metric = CiderD(box_references)

    def score_captions(texts: Sequence[str]) -> Floats:
        return metric.statistics(box_references.compare([tokenize(text) for text in texts]))[:, 0]

    predictions = captions["region_CIDEr"]
    box_count = len(predictions)
    image_indices = np.repeat(np.arange(len(references)), [len(image) for image in references])
    phrase_counts = Counter(text.lower() for image in references for box in image for text in box)
    candidates = [text for text, _ in phrase_counts.most_common(_CONSTANT_CANDIDATE_COUNT)]
    constant_caption = max(candidates, key=lambda text: score_captions([text] * box_count).mean())
    box_scores = {name: score_captions(texts) for name, texts in captions.items()}
    box_scores["region_CIDEr_constant"] = score_captions([constant_caption] * box_count)
    generator = np.random.default_rng(0)
    for name, groups in (("shuffled", np.zeros_like(image_indices)), ("shuffled_in_image", image_indices)):
        permutations = [np.lexsort((generator.random(box_count), groups)).tolist() for _ in range(_SHUFFLE_COUNT)]
        shuffled_scores = [score_captions([predictions[index] for index in indices]) for indices in permutations]
        box_scores[f"region_CIDEr_{name}"] = np.stack(shuffled_scores).mean(0)
    outcomes: list[Outcomes] = [
        {name: scores[image_indices == index].tolist() for name, scores in box_scores.items()}
        for index in range(len(references))
    ]
    return outcomes, constant_caption


def pool_outcomes(image_outcomes: Sequence[Outcomes]) -> tuple[dict[str, float], dict[str, Interval]]:
    """Return each metric's mean over all its values in `image_outcomes`, and its 95% confidence interval."""
    names = tuple(image_outcomes[0])
    rows = [[(sum(outcomes[name]), len(outcomes[name])) for name in names] for outcomes in image_outcomes]
    statistics: dict[Metric, Floats] = {_RatioMetric(names): np.array(rows, dtype=np.float64)}
    return compute_corpus_scores(statistics), compute_bootstrap_intervals(statistics, RESAMPLES, seed=0)


class _RatioMetric(Metric):
    """A metric whose row of statistics holds a sum and a count for each of `names`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def statistics(self, comparison: Comparison) -> Floats:
        raise TypeError("The statistics of _RatioMetric come from pool_outcomes, not from a comparison.")

    def corpus(self, statistics: Floats) -> dict[str, float]:
        sums, counts = statistics.sum(0).T
        return dict(zip(self.names, (sums / counts.clip(min=1)).tolist(), strict=True))
