"""The types that every reader returns."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

ImageId = int | str
SPLITS = ("train", "val", "test")
SERVER = "server"  # the split of images to be captioned for an evaluation server, which holds their references


@dataclass(frozen=True, slots=True)
class Example:
    """One image with its raw captions.

    `id` is the data set's own identifier and keeps its type. `aliases` identify the photo across data sets,
    regardless of its file name and encoding: `flickr:1000268201`, `coco:391895`. `prompt` is the image's cell of
    `data.prompt_column`, if it has one.
    """

    id: ImageId
    path: Path
    captions: tuple[str, ...]
    split: str
    aliases: tuple[str, ...] = ()
    prompt: str | None = None


def list_prompts(examples: Sequence[Example]) -> list[str | None]:
    """Return the prompt of each of `examples`, or an empty list if none has one, which leaves digests unchanged."""
    prompts = [example.prompt for example in examples]
    return prompts if any(prompts) else []


class SplitGenerator(NamedTuple):
    """The `ids` of the images whose splits are generated, and the function that partitions any subset of them."""

    ids: frozenset[ImageId]
    generate: Callable[[Collection[ImageId]], "Splits"]


class Splits(NamedTuple):
    """An assignment of images to splits.

    `by_id` maps each assigned image to its split, and `source` describes where the assignment comes from.
    `generator` is None if the data set assigns every split itself.
    """

    by_id: dict[ImageId, str]
    source: str
    generator: SplitGenerator | None = None


@dataclass(frozen=True)
class Corpus:
    """A data set. `split_source` describes where its splits come from, and is stored with every score.

    `skipped` counts the faulty images that `data.skip_bad` removed. `previous_splits` is the assignment that ignores
    near-duplicates and split keywords in paths, if that differs. Older runs were trained on that assignment.
    """

    name: str
    split_source: str
    examples: tuple[Example, ...]
    skipped: int = 0
    generator: SplitGenerator | None = field(default=None, compare=False)
    previous_splits: Splits | None = field(default=None, compare=False)

    def split(self, name: str) -> list[Example]:
        """Return the examples of the split `name`, in the corpus's order."""
        return [example for example in self.examples if example.split == name]


class Reader(Protocol):
    """Reads one data set format. A reader neither tokenizes captions nor opens images."""

    def read(self) -> Corpus: ...
