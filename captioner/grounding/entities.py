"""The reader of Flickr30k Entities annotations (Plummer et al., 2017)."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from captioner.data.duplicates import aliases
from captioner.errors import UserError
from captioner.grounding.boxes import Box
from captioner.grounding.ground_truth import GroundTruthImage, GroundTruthPhrase
from captioner.storage.files import read_text

_PHRASE_PATTERN = re.compile(r"\[/EN#(\d+)/\S*\s+([^\]]*)\]")  # [/EN#283585/people A man]


def read_entities(root: Path, image_directory: Path, split: str) -> list[GroundTruthImage]:
    """Return the images of `split`, with the annotations under `root` and paths in `image_directory`.

    A phrase with several boxes gets their enclosing box, as in the usual protocol. A phrase with none is omitted.
    """
    images = []
    for name in read_text(root / f"{split}.txt").split():
        boxes = _read_entity_boxes(root / "Annotations" / f"{name}.xml")
        lines = [line for line in read_text(root / "Sentences" / f"{name}.txt").split("\n") if line.strip()]
        sentences, phrases = [], []
        for index, line in enumerate(lines):
            prefix, *parts = _PHRASE_PATTERN.split(line)
            tokens = prefix.split()
            for entity_id, phrase_text, suffix in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                phrase_tokens = phrase_text.split()
                if entity_id in boxes and phrase_tokens:
                    end = len(tokens) + len(phrase_tokens)
                    phrases.append(GroundTruthPhrase(index, len(tokens), end, (boxes[entity_id],)))
                tokens += [*phrase_tokens, *suffix.split()]
            sentences.append(" ".join(tokens))
        path = image_directory / f"{name}.jpg"
        images.append(GroundTruthImage(path, tuple(sentences), tuple(phrases), aliases.from_flickr30k_name(name)))
    return images


def _read_entity_boxes(path: Path) -> dict[str, Box]:
    """Return the enclosing box of each entity ID. The coordinates in `path` are 1-based and inclusive."""
    entity_boxes = defaultdict(list)
    try:
        for element in ElementTree.fromstring(read_text(path)).iterfind("object[bndbox]"):
            box = [float(element.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")]
            for name in element.iterfind("name"):
                entity_boxes[(name.text or "").strip()].append(box)
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{path} is not an Entities annotation ({error}). Extract annotations.zip again.") from error
    edges = {entity_id: list(zip(*boxes, strict=True)) for entity_id, boxes in entity_boxes.items()}
    return {entity_id: (min(x0) - 1, min(y0) - 1, max(x1), max(y1)) for entity_id, (x0, y0, x1, y1) in edges.items()}
