"""Evaluates a run's phrase grounding and region captions against ground-truth boxes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from captioner.data.duplicates.seen_images import match_exactly, match_perceptually, recover_hashes
from captioner.errors import UserError
from captioner.grounding.boxes import Box, to_pixel_boxes
from captioner.grounding.ground_truth import GroundTruthImage
from captioner.grounding.phrases import align_sentences
from captioner.grounding.scores import (
    Outcomes,
    compute_caption_outcomes,
    compute_grounding_outcomes,
    get_box_references,
    pool_outcomes,
)
from captioner.inference.captioner import Captioner
from captioner.metrics.resampling import Interval
from captioner.storage.digests import compute_file_digests
from captioner.vision.images import load_image, read_image_size
from captioner.vision.transforms import crop_image

_MAX_CROP_PIXELS = 100_000_000  # in memory at once


def score_grounding(
    captioner: Captioner, annotated_images: Sequence[GroundTruthImage], with_captions: bool
) -> tuple[dict[str, float], dict[str, Interval], dict[str, Any]]:
    """Return the scores on `annotated_images`, their 95% intervals, and counts of what was evaluated.

    Training images and their copies are excluded. `with_captions` adds the region captions' CIDEr, if the model has a
    describer.
    """
    images = _exclude_training_images(captioner, annotated_images)
    if len(images) < 2:
        raise UserError(
            f"Grounding needs at least 2 images that the run was not trained on; got {len(images)} of "
            f"{len(annotated_images)}. Train with data.exclude=FILE, where FILE lists these images."
        )
    context: dict[str, Any] = {
        "images": len(images),
        "phrases": sum(len(image.phrases) for image in images),
        "left_out_as_trained_on": len(annotated_images) - len(images),
    }
    outcomes = list(_iterate_grounding_outcomes(captioner, images))
    references = [get_box_references(image) for image in images]
    if with_captions and captioner.model.describer is not None and any(references):
        captions = _generate_box_captions(captioner, images, [list(by_box) for by_box in references])
        caption_outcomes, constant_phrase = compute_caption_outcomes(
            [list(by_box.values()) for by_box in references], captions
        )
        outcomes = [{**grounding, **cider} for grounding, cider in zip(outcomes, caption_outcomes, strict=True)]
        context |= {"boxes": sum(map(len, references)), "constant_phrase": constant_phrase}
    return *pool_outcomes(outcomes), context


def _exclude_training_images(captioner: Captioner, images: Sequence[GroundTruthImage]) -> list[GroundTruthImage]:
    trained_on = recover_hashes(captioner.checkpoint.trained_on, captioner.checkpoint.settings.data)
    is_exact = match_exactly(images, compute_file_digests([image.path for image in images]), trained_on)
    is_copy = match_perceptually(images, trained_on, images)
    return [image for image, *matches in zip(images, is_exact, is_copy, strict=True) if not any(matches)]


def _iterate_grounding_outcomes(captioner: Captioner, images: Sequence[GroundTruthImage]) -> Iterator[Outcomes]:
    """Yield the outcomes of each of `images`. The phrases of the next image serve as its control."""
    aligner, vocabulary = captioner.aligner, captioner.checkpoint.vocabulary
    batches = captioner.extract_regions([image.path for image in images], update_store=True)
    image_regions = (batch.select([index]).remove_padding() for batch in batches for index in range(len(batch.mask)))
    for image, control_image, regions in zip(images, [*images[1:], images[0]], image_regions, strict=True):
        alignments = align_sentences(aligner, vocabulary, regions, [*image.sentences, *control_image.sentences])
        alignments, control_alignments = alignments[: len(image.sentences)], alignments[len(image.sentences) :]
        control_regions = [
            control_alignments[sentence_index].find_best_region(start, end)
            for sentence_index, start, end, _ in control_image.phrases
        ]
        boxes = to_pixel_boxes(regions.boxes[0], read_image_size(image.path))
        yield compute_grounding_outcomes(image, boxes, alignments, control_regions)


def _generate_box_captions(
    captioner: Captioner, images: Sequence[GroundTruthImage], boxes_by_image: Sequence[Sequence[Box]]
) -> dict[str, list[str]]:
    """Return, by score name, one caption for each box of `boxes_by_image`.

    The describer's controls are the whole-image generator applied to each box's crop, as in Karpathy and Fei-Fei
    (2015), and to the uncropped image.
    """
    captions: dict[str, list[str]] = defaultdict(list)
    progress_bar = tqdm(images, "Describing", leave=False, delay=2, disable=None)
    for image, boxes in zip(progress_bar, boxes_by_image, strict=True):
        captions["region_CIDEr"] += captioner.caption_boxes(image.path, boxes)
        if captioner.model.generator is not None and captioner.extractor.region_file is None:
            full_image = load_image(image.path)
            batch_size = max(1, _MAX_CROP_PIXELS // (full_image.width * full_image.height))
            for start in range(0, len(boxes), batch_size):
                crops = [crop_image(full_image, box) for box in boxes[start : start + batch_size]]
                captions["region_CIDEr_whole_model_on_crop"] += captioner.caption(crops)
            captions["region_CIDEr_whole_model"] += [captioner.caption(image.path)] * len(boxes)
    return captions
