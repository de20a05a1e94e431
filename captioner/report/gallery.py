"""A report's images, with each run's caption, its scores, and each word's region and uncertainty."""

import base64
import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from captioner.data.batching import pad_token_ids
from captioner.evaluation.result_files.recognition import is_result_file
from captioner.generators.updown import UpDown
from captioner.grounding.phrases import align_sentences
from captioner.inference.captioner import Captioner
from captioner.metrics.coco_files import PREDICTIONS, REFERENCES, UNCERTAINTY, read_predictions_and_references
from captioner.metrics.scorer import CaptionScorer
from captioner.runtime.devices import inference_context
from captioner.storage.json_files import read_json
from captioner.structures import Captions, Regions
from captioner.text.vocabulary import split_words
from captioner.vision.images import BadImageError, load_thumbnail

_SCORE_NAMES = ("CIDEr", "Bleu_4", "ROUGE_L")
_THUMBNAIL_SIZE, _SMALL_THUMBNAIL_SIZE = 320, 224  # pixels
_SMALL_THUMBNAIL_THRESHOLD = 1500  # images


def build_gallery(runs: Sequence[tuple[Captioner, Path | None]]) -> tuple[list[dict[str, Any]], list[float]]:
    """Return a record for each image that `runs` were evaluated on, and each run's uncertainty scale.

    A run is a model with its evaluation directory. Its scale is the 99th percentile of its words' model uncertainty.
    """
    images: dict[str, dict[str, Any]] = {}
    uncertainty_scales = []
    for run_index, (captioner, directory) in enumerate(runs):
        model_uncertainties = [0.0]
        for path, references, entry in _read_entries(captioner, directory) if directory else ():
            image = {"name": Path(path).name, "references": references, "entries": [None] * len(runs)}
            images.setdefault(path, image)["entries"][run_index] = entry
            model_uncertainties += [model for _, model in entry.get("uncertainties", ())]
        uncertainty_scales.append(max(float(np.percentile(model_uncertainties, 99)), 1e-6))
    size = _THUMBNAIL_SIZE if len(images) <= _SMALL_THUMBNAIL_THRESHOLD else _SMALL_THUMBNAIL_SIZE
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        thumbnails = pool.map(partial(_encode_thumbnail, size=size), images)
        records = [image | thumbnail for image, thumbnail in zip(images.values(), thumbnails, strict=True)]
    return records, uncertainty_scales


def _read_entries(captioner: Captioner, directory: Path) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
    """Yield the path, the references and the gallery entry of each image that is evaluated in `directory`."""
    if not read_json(directory / PREDICTIONS):
        return
    captions, references = read_predictions_and_references(directory / PREDICTIONS, directory / REFERENCES)
    captions = {image_id: " ".join(caption.split()) for image_id, caption in captions.items()}
    paths = {image["id"]: image["path"] for image in read_json(directory / REFERENCES)["images"]}
    scores = CaptionScorer(references).per_image(captions)
    uncertainty_records = read_json(directory / UNCERTAINTY) if is_result_file(directory / UNCERTAINTY) else []
    uncertainty_by_id = {record["image_id"]: record for record in uncertainty_records}
    groundable = {
        image_id: caption
        for image_id, caption in captions.items()
        if Path(paths[image_id]).is_file() and split_words(caption)
    }
    boxes = _find_token_boxes(captioner, [paths[image_id] for image_id in groundable], list(groundable.values()))
    boxes_by_id = dict(zip(groundable, boxes, strict=False))  # a model without boxes yields none
    for index, (image_id, caption) in enumerate(captions.items()):
        image_scores = {name: round(float(scores[name][index]), 3) for name in _SCORE_NAMES}
        entry: dict[str, Any] = {"caption": caption, "scores": image_scores}
        if image_id in boxes_by_id:
            entry["boxes"] = boxes_by_id[image_id]
        if uncertainty := uncertainty_by_id.get(image_id):
            entry["scores"] |= {f"{kind} uncertainty": round(uncertainty[kind], 4) for kind in ("data", "model")}
            word_values = np.array([[word["data"], word["model"]] for word in uncertainty["words"]])
            entry["uncertainties"] = _sum_by_token(caption, word_values)
        yield paths[image_id], references[image_id], entry


def _sum_by_token(caption: str, word_values: np.ndarray) -> list[list[float]]:
    """Sum `word_values` [words, 2] over each whitespace token of `caption`. A token such as "man's" has two words."""
    ends = list(accumulate(len(split_words(token)) for token in caption.split()))
    return [values.sum(0).round(4).tolist() for values in np.split(word_values.reshape(-1, 2), ends)[:-1]]


def _find_token_boxes(captioner: Captioner, paths: Sequence[str], captions: Sequence[str]) -> Iterator[list[list[int]]]:
    """Yield, for each of `captions`, each whitespace token's box in percent of the image.

    The box is the aligner's, or without an aligner the one that an Up-Down generator attends to most.
    """
    model, vocabulary, start = captioner.model, captioner.checkpoint.vocabulary, 0
    if not captioner.checkpoint.widths.box or not (model.aligner or isinstance(model.generator, UpDown)):
        return
    for regions in captioner.extract_regions(paths):
        batch_captions = captions[start : start + len(regions.mask)]
        start += len(batch_captions)
        if model.aligner is not None:
            owner = range(len(batch_captions))
            alignments = align_sentences(model.aligner, vocabulary, regions, batch_captions, owner=owner)
            region_indices = [alignment.path for alignment in alignments]
        else:
            region_indices = _find_attended_regions(captioner, regions, batch_captions)
        for boxes, indices in zip((100 * regions.boxes).round().int().tolist(), region_indices, strict=True):
            yield [boxes[index] for index in indices]


def _find_attended_regions(captioner: Captioner, regions: Regions, captions: Sequence[str]) -> list[list[int]]:
    """Return, for each of `captions`, the region with the most attention at each whitespace token's first word."""
    generator, device, vocabulary = captioner.model.generator, captioner.device, captioner.checkpoint.vocabulary
    assert isinstance(generator, UpDown)
    token_ids = [vocabulary.encode_text(caption) for caption in captions]
    encoded_captions = Captions(pad_token_ids(token_ids), torch.arange(len(token_ids))).to(device)
    with inference_context(device, torch.float32):
        attention = generator.attention(regions, encoded_captions)
    region_indices = attention.argmax(1).cpu().split([len(ids) for ids in token_ids])
    return [
        indices[_find_first_positions(caption, vocabulary.assign_words(caption))].tolist()
        for indices, caption in zip(region_indices, captions, strict=True)
    ]


def _find_first_positions(caption: str, word_indices: Sequence[int]) -> list[int]:
    """Return, for each whitespace token of `caption`, the position of the model's first token of its first word.

    `word_indices` is the word of each of the model's tokens. Punctuation gets the next word's position, or END's.
    """
    first_words = [0, *accumulate(len(split_words(token)) for token in caption.split())][:-1]
    return np.searchsorted(np.maximum.accumulate(word_indices), first_words).tolist()


def _encode_thumbnail(path: str, size: int) -> dict[str, Any]:
    try:
        image = load_thumbnail(path, size)
    except BadImageError:  # the file has moved since the evaluation, and the page shows a notice instead
        return {}
    image.save(buffer := io.BytesIO(), "JPEG", quality=65, optimize=True)
    return {"thumbnail": base64.b64encode(buffer.getvalue()).decode(), "aspect": round(image.width / image.height, 4)}
