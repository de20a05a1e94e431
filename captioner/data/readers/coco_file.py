"""A caption file in COCO's format."""

import contextlib
import io
import logging
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools.coco import COCO

from captioner.data.corpus import ImageId
from captioner.data.duplicates import aliases
from captioner.data.readers.records import clean_captions, find_field_problem, get_id_sort_key, reject_invalid_entries
from captioner.errors import UserError
from captioner.metrics.annotation_flags import is_flagged
from captioner.storage.json_files import read_json

log = logging.getLogger(__name__)


class CocoImage(NamedTuple):
    """An image record with its captions. `name` is its file name."""

    id: ImageId
    name: str
    captions: tuple[str, ...]
    aliases: tuple[str, ...]


def read_coco_file(path: Path, *, with_captions: bool = True) -> list[CocoImage]:
    """Return the images in the file `path`, each with its captions sorted by annotation id if `with_captions` is true.

    Flagged annotations are dropped, and so is an image that has no others.
    """
    # If passed the path, pycocotools would open it in the locale's encoding and fail on a byte-order mark.
    coco = COCO()
    content = read_json(path)
    if not with_captions and isinstance(content, dict):
        content["annotations"] = []
    _validate_content(path, content)
    # With `categories`, which some caption files have, pycocotools requires a category for every caption.
    coco.dataset = {"images": content["images"], "annotations": content["annotations"]}
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    images = []
    for record in content["images"]:
        # `getAnnIds` would treat a string id as a list of characters.
        annotations = sorted(coco.imgToAnns[record["id"]], key=lambda annotation: get_id_sort_key(annotation["id"]))
        if annotations and all(map(is_flagged, annotations)):
            continue
        captions = clean_captions(annotation["caption"] for annotation in annotations if not is_flagged(annotation))
        name = record["file_name"]
        image_aliases = aliases.from_coco_record(name, str(record.get("coco_url")), str(record.get("flickr_url")))
        images.append(CocoImage(record["id"], name, captions, image_aliases))
    if dropped_count := len(content["images"]) - len(images):
        log.info("Excluded %d images of %s whose captions are all precanned or rejected.", dropped_count, path.name)
    return images


def _validate_content(path: Path, content: Any) -> None:
    if problem := find_field_problem(content, images=list, annotations=list):
        raise UserError(f"{path} is not a COCO captions file: it {problem}. Unpack the annotations again.")
    reject_invalid_entries(
        path,
        [
            f"images[{index}] {problem}"
            for index, record in enumerate(content["images"])
            if (problem := find_field_problem(record, id=(int, str), file_name=str))
        ],
        "each image must have an 'id' and a 'file_name'",
    )
    image_ids = {record["id"] for record in content["images"]}
    problems = []
    for index, record in enumerate(content["annotations"]):
        if problem := find_field_problem(record, id=(int, str), image_id=(int, str), caption=str):
            problems.append(f"annotations[{index}] {problem}")
        elif record["image_id"] not in image_ids:
            problems.append(f"annotations[{index}] is for the unknown image {record['image_id']!r}")
    reject_invalid_entries(path, problems, "each annotation must have an 'id', a 'caption' and a known 'image_id'")
