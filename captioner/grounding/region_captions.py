"""Selection of the most salient captioned boxes of an image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from captioner.alignment.aligner import Aligner
from captioner.grounding.boxes import Box, compute_overlaps
from captioner.grounding.phrases import align_sentences
from captioner.structures import Regions
from captioner.text.vocabulary import Vocabulary

_PRIOR_WEIGHT = 6
_MAX_IOU = 0.5
_MAX_SAME_PHRASE_OVERLAP = 0.3  # intersection over the smaller area, for two boxes with the same phrase


class RegionCaption(NamedTuple):
    """A generated `phrase` for `box`. `score` is the aligner's score of the pair."""

    phrase: str
    box: Box
    score: float


def select_salient_regions(
    aligner: Aligner, vocabulary: Vocabulary, image: Regions, phrases: Sequence[str], boxes: Sequence[Box], count: int
) -> list[RegionCaption]:
    """Return up to `count` captioned boxes of one `image`, most salient first, after non-maximum suppression.

    `boxes` has every region in pixels, and `phrases` has a phrase for each real region but the whole image. A box's
    salience is its standardized score with its phrase, plus the aligner's prior for large and confident boxes. Only
    boxes of above-average salience are returned, but always at least one.
    """
    region_indices = image.mask[0].nonzero()[1:, 0].tolist()
    alignments = align_sentences(aligner, vocabulary, image, phrases)
    scores = [
        float(alignment.affinity[:, region].sum()) for alignment, region in zip(alignments, region_indices, strict=True)
    ]
    score_tensor = torch.tensor(scores)
    standardized_scores = (score_tensor - score_tensor.mean()) / score_tensor.std(correction=0).clamp(min=1e-6)
    prior = aligner.compute_region_prior(image.boxes)[0, region_indices].cpu()
    salience = standardized_scores + _PRIOR_WEIGHT * (prior - prior.mean())
    candidates = salience.argsort(descending=True, stable=True).tolist()[: max(1, int((salience > 0).sum()))]
    box_tensor = torch.tensor([boxes[region] for region in region_indices])
    iou, overlap = compute_overlaps(box_tensor, box_tensor)
    selected: list[int] = []
    for index in candidates:
        is_duplicate = any(
            iou[index, other] > _MAX_IOU
            or (phrases[index] == phrases[other] and overlap[index, other] > _MAX_SAME_PHRASE_OVERLAP)
            for other in selected
        )
        if len(selected) < count and not is_duplicate:
            selected.append(index)
    return [RegionCaption(phrases[index], boxes[region_indices[index]], scores[index]) for index in selected]
