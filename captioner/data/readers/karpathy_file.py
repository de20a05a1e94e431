"""The `dataset_*.json` files of Karpathy and Fei-Fei (2015), which hold captions and the splits that papers use."""

from pathlib import Path
from typing import NamedTuple

from captioner.data.corpus import ImageId
from captioner.data.readers.records import clean_captions, find_field_problem, reject_invalid_entries
from captioner.errors import UserError
from captioner.storage.json_files import read_json

_SPLIT_BY_NAME = {"train": "train", "restval": "train", "val": "val", "test": "test"}


class KarpathyImage(NamedTuple):
    """An image record. `id` is its `cocoid`, or else its file `name`.

    `subdirectory` is the image set for COCO, such as `val2014`, and empty for Flickr.
    """

    id: ImageId
    subdirectory: str
    name: str
    split: str
    captions: tuple[str, ...]


class KarpathyFile(NamedTuple):
    dataset: str
    split_source: str
    images: list[KarpathyImage]


def read_karpathy_file(path: Path) -> KarpathyFile:
    """Return the content of the file `path`, with `restval` as train. Raise `UserError` if it is malformed."""
    content = read_json(path)
    if problem := find_field_problem(content, images=list):
        raise UserError(f"{path} is not one of Karpathy's files: it {problem}. Unpack it from caption_datasets.zip.")
    reject_invalid_entries(
        path,
        [
            f"images[{index}] {problem}"
            for index, record in enumerate(content["images"])
            if (problem := _find_record_problem(record))
        ],
        f"each image needs a 'filename', 'sentences' with 'raw' text, and a 'split' in {', '.join(_SPLIT_BY_NAME)}",
    )
    images = []
    for record in content["images"]:
        subdirectory, name = record.get("filepath") or "", record["filename"]
        captions = clean_captions(sentence["raw"] for sentence in record["sentences"])
        images.append(
            KarpathyImage(record.get("cocoid", name), subdirectory, name, _SPLIT_BY_NAME[record["split"]], captions)
        )
    source = f"Karpathy's split in {path.name}"
    if any(record["split"] == "restval" for record in content["images"]):
        source += ", with restval in train"
    return KarpathyFile(str(content.get("dataset") or path.stem.removeprefix("dataset_")), source, images)


def _find_record_problem(record: dict) -> str | None:
    if problem := find_field_problem(record, filename=str, split=str, sentences=list):
        return problem
    if record["split"] not in _SPLIT_BY_NAME:
        return f"is in the unknown split {record['split']!r}"
    if problem := find_field_problem(
        {"cocoid": 0, "filepath": "", **record}, cocoid=(int, str), filepath=(str, type(None))
    ):
        return problem
    for sentence in record["sentences"]:
        if problem := find_field_problem(sentence, raw=str):
            return f"has a sentence that {problem}"
    return None
