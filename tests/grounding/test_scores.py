from pathlib import Path

import pytest
import torch
from torchvision.ops import box_iou

from captioner.grounding.boxes import compute_overlaps
from captioner.grounding.ground_truth import GroundTruthImage, GroundTruthPhrase
from captioner.grounding.phrases import SentenceAlignment
from captioner.grounding.scores import compute_caption_outcomes, compute_grounding_outcomes, pool_outcomes
from captioner.metrics.scorer import CaptionScorer


def test_iou_matches_torchvision():
    torch.manual_seed(0)
    corners = torch.rand(20, 2)
    boxes = torch.cat([corners, corners + torch.rand(20, 2)], dim=1)
    torch.testing.assert_close(compute_overlaps(boxes, boxes[:7])[0], box_iou(boxes, boxes[:7]))


def test_overlap_is_relative_to_smaller_box():
    others = torch.tensor([[2.0, 2, 4, 4], [8, 0, 12, 5], [-10, -10, 20, 5], [10, 10, 11, 11]])
    assert compute_overlaps(torch.tensor([[0.0, 0, 10, 10]]), others)[1].tolist() == [[1, 0.5, 0.5, 0]]


def test_grounding_scores_match_worked_example():
    boxes = [(0.0, 0.0, 100.0, 100.0), (0.0, 0.0, 20.0, 20.0), (70.0, 70.0, 80.0, 80.0)]
    phrases = (GroundTruthPhrase(0, 0, 2, ((0, 0, 20, 30),)), GroundTruthPhrase(0, 2, 3, ((60, 60, 100, 100),)))
    image = GroundTruthImage(Path(), ("a b c",), phrases, ())
    alignment = SentenceAlignment(torch.tensor([[0, 1, 2], [0, 3, 0], [0, 0, 1.0]]), [2, 1, 2])
    outcomes = compute_grounding_outcomes(image, boxes, [alignment], control_regions=[2])
    assert pool_outcomes([outcomes])[0] == {
        **{"pointing": 1, "pointing_centre": 0, "pointing_top_detection": 0.5, "pointing_other_sentence": 0.5},
        **{"recall": 0.5, "recall_whole_image": 0, "recall_top_detection": 0.5, "recall_other_sentence": 0},
        **{"pointing_ceiling": 1, "recall_ceiling": 0.5, "word_pointing": 2 / 3},
    }


def test_means_weight_phrases_and_intervals_resample_images():
    scores, intervals = pool_outcomes([{"hit": [1] * 90}, {"hit": [0] * 10}])
    assert (scores["hit"], intervals["hit"]) == (0.9, (0, 1))


def test_region_cider_and_best_constant_caption_match_caption_scorer():
    references = [[["a man", "the man"], ["a red car"]], [["a man"], ["green grass", "grass"], ["a dog"]]]
    predictions = ["a man", "a car", "a woman", "grass", "a dog"]
    outcomes, constant_caption = compute_caption_outcomes(references, {"region_CIDEr": predictions})
    scores = pool_outcomes(outcomes)[0]
    scorer = CaptionScorer(dict(enumerate(box for image in references for box in image)))
    assert scores["region_CIDEr"] == pytest.approx(scorer.score(dict(enumerate(predictions)))["CIDEr"])
    assert constant_caption == "a man"
    assert scores["region_CIDEr_constant"] == pytest.approx(scorer.score(dict.fromkeys(range(5), "a man"))["CIDEr"])
    assert scores["region_CIDEr_shuffled"] < scores["region_CIDEr"] / 2
