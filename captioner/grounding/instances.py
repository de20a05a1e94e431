"""The reader of COCO instance boxes, as ground truth for the category names that occur in captions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from captioner.data.readers.coco_file import read_coco_file
from captioner.errors import UserError
from captioner.grounding.boxes import Box
from captioner.grounding.ground_truth import GroundTruthImage, GroundTruthPhrase
from captioner.storage.json_files import read_json

# Few captions contain the category name "person".
_PERSON_SYNONYMS = "man men woman women boy boys girl girls child children kid kids guy lady people"


def read_instances(root: Path, image_directory: Path | None, split: str) -> list[GroundTruthImage]:
    """Return the images of the latest year of `split` under `root`. `image_directory` defaults to COCO's own.

    A category name matches any instance of that category in the image. Crowd annotations are omitted.
    """
    paths = sorted((root / "annotations").glob(f"instances_{split}20??.json"))
    if not paths:
        raise UserError(f"{root / 'annotations'} has no instances_{split}2017.json. Pass --split val or --split train.")
    path = paths[-1]
    content, subset = read_json(path), path.stem.removeprefix("instances_")
    boxes: dict[object, dict[str, list[Box]]] = defaultdict(lambda: defaultdict(list))  # by image ID, then category
    try:
        names = {category["id"]: category["name"] for category in content["categories"]}
        for instance in content["annotations"]:
            x, y, width, height = instance["bbox"]
            if not instance.get("iscrowd"):
                boxes[instance["image_id"]][names[instance["category_id"]]].append((x, y, x + width, y + height))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a COCO instances file ({error!r}). Extract the annotations again.") from error
    return [
        GroundTruthImage(
            (image_directory or root / subset) / image.name,
            image.captions,
            tuple(_find_mentions(image.captions, boxes[image.id])),
            image.aliases,
        )
        for image in read_coco_file(path.with_name(f"captions_{subset}.json"))
    ]


def _find_mentions(sentences: Sequence[str], boxes: Mapping[str, Sequence[Box]]) -> Iterator[GroundTruthPhrase]:
    """Yield a phrase for each singular or plural occurrence in `sentences` of a category name in `boxes`."""
    categories = {f"{name}{suffix}": name for name in boxes for suffix in ("", "s", "es")}
    categories |= dict.fromkeys(_PERSON_SYNONYMS.split() if "person" in boxes else (), "person")
    for index, sentence in enumerate(sentences):
        tokens, start = [token.lower().strip(".,;:!?\"'") for token in sentence.split()], 0
        while start < len(tokens):
            # The longest match wins, so that "hot dog" does not match "dog".
            end = next((end for end in (start + 2, start + 1) if " ".join(tokens[start:end]) in categories), None)
            if end is not None:
                end = min(end, len(tokens))
                yield GroundTruthPhrase(index, start, end, tuple(boxes[categories[" ".join(tokens[start:end])]]))
            start = end or start + 1
