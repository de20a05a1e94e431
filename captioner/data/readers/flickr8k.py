"""Flickr8k (Hodosh, Young and Hockenmaier, 2013)."""

from collections.abc import Collection
from pathlib import Path

from captioner.data.corpus import Corpus, Example, Splits
from captioner.data.duplicates import aliases
from captioner.data.readers.layout import FLICKR8K_IMAGES, KAGGLE_CAPTIONS, find_path, make_absolute, require_path
from captioner.data.readers.records import build_sorted_corpus, read_numbered_lines, reject_invalid_entries
from captioner.data.readers.token_file import read_flickr_captions
from captioner.data.splits import SeededSplits, read_karpathy_splits
from captioner.errors import UserError
from captioner.registry import register

_SPLIT_FILES = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}


@register("data", "flickr8k")
class Flickr8kReader:
    """Reads the images of the three official split lists from `root`.

    Kaggle's copy has no lists. Its splits come from `dataset_flickr8k.json`, or else from `SeededSplits`.
    The token file also captions 91 images that are in no list, and `2258277193_586949ec62.jpg.1`, which has no file.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = make_absolute(root)

    def read(self) -> Corpus:
        candidates = (*_list_text_paths("Flickr8k.token.txt"), *KAGGLE_CAPTIONS)
        file = require_path(self.root, candidates, "Flickr8k's captions", "Flickr8k_text.zip or Kaggle's archive")
        directory = require_path(self.root, FLICKR8K_IMAGES, "Flickr8k's images", "Flickr8k_Dataset.zip")
        captions = read_flickr_captions(file)
        source: str | Splits
        if file.name in KAGGLE_CAPTIONS and not self._has_split_lists():
            source = read_karpathy_splits(self.root, "flickr8k", captions) or SeededSplits().assign_splits(captions)
            assignments = [(name, source.by_id[name]) for name in captions if name in source.by_id]
        else:
            source = "Flickr8k's official split lists"
            assignments = [
                (name, split) for split in _SPLIT_FILES for name in self._read_split_list(split, captions, file)
            ]
        examples = [
            Example(name, directory / name, captions[name], split, aliases.from_file_name(name))
            for name, split in assignments
        ]
        return build_sorted_corpus("flickr8k", source, examples)

    def _has_split_lists(self) -> bool:
        return any(find_path(self.root, _list_text_paths(file_name)) for file_name in _SPLIT_FILES.values())

    def _read_split_list(self, split: str, captioned_names: Collection[str], caption_file: Path) -> list[str]:
        file_name = _SPLIT_FILES[split]
        path = require_path(self.root, _list_text_paths(file_name), file_name, "Flickr8k_text.zip")
        lines = list(read_numbered_lines(path))
        if not lines:
            raise UserError(f"{path} is empty. Unpack Flickr8k_text.zip again.")
        problems = [f"line {number}: {name[:80]!r}" for number, name in lines if name not in captioned_names]
        reject_invalid_entries(path, problems, f"each line must name an image that has captions in {caption_file.name}")
        return [name for _, name in lines]


def _list_text_paths(file_name: str) -> tuple[str, str]:
    return file_name, f"Flickr8k_text/{file_name}"
