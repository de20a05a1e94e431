"""Reads COCO results and caption annotations for scoring. Image ids are opaque and keep their type."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from captioner.errors import UserError, format_list
from captioner.metrics.annotation_flags import is_flagged
from captioner.storage.json_files import read_json

CaptionById = dict[int | str, str]
ReferencesById = dict[int | str, list[str]]

# The file names in an evaluation directory.
PREDICTIONS, REFERENCES, UNCERTAINTY = "predictions.json", "references.json", "uncertainty.json"
_EXAMPLE_RECORD = '{"image_id": 42, "caption": "a dog runs"}'
_MAX_LISTED_COUNT = 5
_MAX_VALUE_LENGTH = 80  # characters in an error message


class ScoringInput(NamedTuple):
    """The predictions to score with their references, and counts of the images that are not scored."""

    predictions: CaptionById
    references: ReferencesById
    unpredicted_count: int  # images with a usable reference and no prediction
    flagged_count: int  # predicted images whose references are all flagged


def read_scoring_input(predictions_path: Path, references_path: Path) -> ScoringInput:
    """Read COCO results and annotations. Flagged references are dropped, and so are the images left with none."""
    return _read_files(predictions_path, references_path)[0]


def read_predictions_and_references(
    predictions_path: Path, references_path: Path
) -> tuple[CaptionById, ReferencesById]:
    """Return the predictions that can be scored, and the references of their images."""
    return read_scoring_input(predictions_path, references_path)[:2]


def read_paired_predictions(
    a_path: Path, b_path: Path, references_path: Path
) -> tuple[CaptionById, CaptionById, ReferencesById]:
    """Return the predictions in `a_path` and `b_path`, which must be for the same images, and their references."""
    (a, references, *_), flagged_ids = _read_files(a_path, references_path)
    b = _parse_predictions(read_json(b_path), b_path)
    b = {image_id: caption for image_id, caption in b.items() if image_id not in flagged_ids}
    mismatches = [
        f"Only in {path}:\n{_format_ids(unpaired_ids)}"
        for path, predictions, other_predictions in ((a_path, a, b), (b_path, b, a))
        if (unpaired_ids := [image_id for image_id in predictions if image_id not in other_predictions])
    ]
    if mismatches:
        raise UserError(
            "\n".join(["A paired test needs the same images. Caption the same split with both models.", *mismatches])
        )
    return a, b, references


def _read_files(predictions_path: Path, references_path: Path) -> tuple[ScoringInput, set[int | str]]:
    """Return the input to score, and the ids of all images whose references are all flagged."""
    results, annotations = read_json(predictions_path), read_json(references_path)
    if _is_annotation_file(results) and isinstance(annotations, list):
        raise UserError(
            f"{predictions_path} holds annotations and {references_path} holds results. "
            "Swap them: the predictions come first."
        )
    predictions = _parse_predictions(results, predictions_path)
    references = _parse_references(annotations, references_path)
    if unknown_ids := [image_id for image_id in predictions if image_id not in references]:
        raise UserError(_describe_unknown_ids(unknown_ids, references, predictions_path, references_path))
    flagged_ids = {image_id for image_id, captions in references.items() if not captions}
    scored = {image_id: caption for image_id, caption in predictions.items() if image_id not in flagged_ids}
    if not scored:
        raise UserError(
            f"In {references_path}, every reference of the {len(predictions)} predicted images is flagged "
            "is_precanned or is_rejected, so there is nothing to score. Pass predictions for other images."
        )
    unpredicted_count = len(references) - len(flagged_ids) - len(scored)
    scored_references = {image_id: references[image_id] for image_id in scored}
    return ScoringInput(scored, scored_references, unpredicted_count, len(predictions) - len(scored)), flagged_ids


def _is_annotation_file(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("annotations"), list)


def _parse_predictions(content: Any, path: Path) -> CaptionById:
    if not isinstance(content, list):
        raise UserError(
            f"{path} is not a COCO results file. Pass the predictions first, as a list: [{_EXAMPLE_RECORD}, ...]."
        )
    records = _parse_records(content, path, "prediction")
    id_counts = Counter(image_id for image_id, _ in records)
    if duplicate_ids := [image_id for image_id, count in id_counts.items() if count > 1]:
        raise UserError(
            f"{path} has several captions for these image ids. Keep one for each image:\n{_format_ids(duplicate_ids)}"
        )
    return dict(records)


def _parse_references(content: Any, path: Path) -> ReferencesById:
    """Return the unflagged captions by image id. An image whose captions are all flagged has an empty list."""
    if not _is_annotation_file(content):
        raise UserError(
            f"{path} is not a COCO annotation file. Pass one such as captions_val2017.json, "
            f'which holds {{"annotations": [{_EXAMPLE_RECORD}, ...]}}.'
        )
    annotations = content["annotations"]
    first = next(iter(annotations), None)
    if isinstance(first, dict) and "caption" not in first and first.keys() & {"bbox", "segmentation", "segments_info"}:
        raise UserError(f"{path} annotates objects and has no captions. Pass the matching captions_*.json file.")
    records = _parse_records(annotations, path, "annotation")
    references: ReferencesById = {}
    for (image_id, caption), annotation in zip(records, annotations, strict=True):
        references.setdefault(image_id, []).extend([] if is_flagged(annotation) else [caption])
    return references


def _parse_records(records: list[Any], path: Path, record_type: str) -> list[tuple[int | str, str]]:
    """Return the (image id, caption) of each of `records`. `record_type` names a record in error messages."""
    if not records:
        raise UserError(f"{path} has no {record_type}s. Pass a file with at least one, such as {_EXAMPLE_RECORD}.")
    errors = [
        f"{record_type} {number} {error}"
        for number, record in enumerate(records, 1)
        if (error := _find_record_error(record))
    ]
    if errors:
        raise UserError(
            f"{path} has invalid {record_type}s. Each must have the form {_EXAMPLE_RECORD}:\n"
            f"{format_list(errors, limit=_MAX_LISTED_COUNT)}"
        )
    return [(record["image_id"], record["caption"]) for record in records]


def _find_record_error(record: Any) -> str | None:
    if not isinstance(record, dict):
        return f"is {_format_value(record)}, not an object"
    for key in ("image_id", "caption"):
        if key not in record:
            return f'has no "{key}"'
    image_id, caption = record["image_id"], record["caption"]
    # Data frames write 42 as 42.0, which is the same dictionary key. True is not an id, although it equals 1.
    if type(image_id) not in (int, str) and not (isinstance(image_id, float) and image_id.is_integer()):
        return f"has the image id {_format_value(image_id)}, which is neither an integer nor a string"
    if not isinstance(caption, str):
        return f"(image {_format_value(image_id)}) has the caption {_format_value(caption)}, which is not text"
    return None


def _describe_unknown_ids(
    unknown_ids: list[int | str], references: ReferencesById, predictions_path: Path, references_path: Path
) -> str:
    """Return the error message for predicted ids that `references` lacks, naming a type mismatch if there is one."""
    reference_id_by_digits = {str(image_id).lstrip("0"): image_id for image_id in references}
    for image_id in unknown_ids:
        reference_id = reference_id_by_digits.get(str(image_id).lstrip("0"))
        if reference_id is not None and isinstance(reference_id, str) != isinstance(image_id, str):
            return (
                f"{predictions_path} has the image id {_format_value(image_id)} where {references_path} has "
                f"{_format_value(reference_id)}. "
                f"Write the predictions' ids as {'strings' if isinstance(reference_id, str) else 'integers'} too."
            )
    return (
        f"{references_path} has no captions for these image ids of {predictions_path} (its own ids look like "
        f"{_format_value(next(iter(references)))}). Pass the annotations of the split that was captioned, or remove "
        f"these predictions:\n{_format_ids(unknown_ids)}"
    )


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."


def _format_ids(image_ids: list[int | str]) -> str:
    return format_list([_format_value(image_id) for image_id in image_ids], limit=_MAX_LISTED_COUNT)
