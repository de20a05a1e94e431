"""Phrases with ground-truth boxes. They are used only for evaluation, never for training."""

from pathlib import Path
from typing import Any, NamedTuple

from captioner.data.duplicates import aliases
from captioner.data.scenes import Scenes
from captioner.errors import UserError
from captioner.grounding.boxes import Box
from captioner.storage.json_files import read_json


class GroundTruthPhrase(NamedTuple):
    """The whitespace tokens `start:end` of the image's sentence at index `sentence`. Any of `boxes` is correct."""

    sentence: int
    start: int
    end: int
    boxes: tuple[Box, ...]


class GroundTruthImage(NamedTuple):
    """An annotated image. `aliases` identifies it in other data sets."""

    path: Path
    sentences: tuple[str, ...]
    phrases: tuple[GroundTruthPhrase, ...]
    aliases: tuple[str, ...]

    def get_phrase_text(self, phrase: GroundTruthPhrase) -> str:
        """Return the tokens of `phrase`, joined by spaces."""
        return " ".join(self.sentences[phrase.sentence].split()[phrase.start : phrase.end])


def read_phrase_file(path: Path, image_directory: Path) -> list[GroundTruthImage]:
    """Read the JSON list of {"image", "sentences", "phrases": [{"sentence", "start", "end", "box"}]} at `path`.

    Each "image" is relative to `image_directory`.
    """
    images, records = [], read_json(path)
    for index, record in enumerate(records if isinstance(records, list) else [{}]):
        try:
            sentences = tuple(" ".join(text.split()) for text in record["sentences"])
            phrases = tuple(_parse_phrase(phrase_record, sentences) for phrase_record in record["phrases"])
            name = record["image"]
            images.append(GroundTruthImage(image_directory / name, sentences, phrases, aliases.from_file_name(name)))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"Entry {index} of {path} is invalid ({error!r}). Each entry requires 'image', 'sentences' and "
                "'phrases', and each phrase requires 'sentence', 'start', 'end' and 'box'."
            ) from error
    return images


def _parse_phrase(record: dict[str, Any], sentences: tuple[str, ...]) -> GroundTruthPhrase:
    sentence, start, end = record["sentence"], record["start"], record["end"]
    x0, y0, x1, y1 = map(float, record["box"])
    if not (0 <= sentence < len(sentences) and 0 <= start < end <= len(sentences[sentence].split())):
        raise ValueError(f"sentence {sentence} has no tokens {start}:{end}")
    if not (x0 < x1 and y0 < y1):
        raise ValueError(f"box must be x0, y0, x1, y1 with x0 < x1 and y0 < y1; got {record['box']}")
    return GroundTruthPhrase(sentence, start, end, ((x0, y0, x1, y1),))


def read_scenes(scenes: Scenes, split: str) -> list[GroundTruthImage]:
    """Return the `scenes` of `split` that have several objects. Two of a scene's five captions may omit objects."""
    images = []
    for example in scenes.read().split(split):
        scene = scenes.scene(example)
        phrases = tuple(
            GroundTruthPhrase(index, mention.start, mention.end, (scene.objects[mention.object].box,))
            for index, caption in enumerate(scene.captions)
            for mention in caption.mentions
        )
        if len(scene.objects) > 1:
            images.append(GroundTruthImage(example.path, example.captions, phrases, example.aliases))
    return images
