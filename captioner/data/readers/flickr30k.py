"""Flickr30k (Young, Lai, Hodosh and Hockenmaier, 2014)."""

from collections.abc import Collection
from pathlib import Path

from captioner.data.corpus import Corpus, Example, ImageId, SplitGenerator, Splits
from captioner.data.duplicates import aliases
from captioner.data.readers.layout import FLICKR30K_IMAGES, KAGGLE_CAPTIONS, make_absolute, require_path
from captioner.data.readers.records import build_sorted_corpus
from captioner.data.readers.token_file import read_flickr_captions
from captioner.data.splits import read_karpathy_splits, sort_by_hash
from captioner.registry import register

_CAPTION_FILES = (
    *("results_20130124.token", "flickr30k/results_20130124.token"),
    *("results.csv", "flickr30k_images/results.csv", "archive/flickr30k_images/results.csv", *KAGGLE_CAPTIONS),
)
_MAX_HELD_OUT_IMAGES = 1000  # in val and in test each


@register("data", "flickr30k")
class Flickr30kReader:
    """Reads the official files or Kaggle's from `root`.

    The splits come from `dataset_flickr30k.json` if `root` has it, and else from a fixed rule.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = make_absolute(root)

    def read(self) -> Corpus:
        file = require_path(self.root, _CAPTION_FILES, "Flickr30k's captions", "flickr30k.tar.gz or Kaggle's archive")
        directory = require_path(self.root, FLICKR30K_IMAGES, "Flickr30k's images", "flickr30k-images.tar")
        captions = read_flickr_captions(file)
        splits = read_karpathy_splits(self.root, "flickr30k", captions) or _assign_fixed_splits(captions)
        examples = [
            Example(name, directory / name, captions[name], splits.by_id[name], aliases.from_flickr30k_name(name))
            for name in captions
            if name in splits.by_id
        ]
        return build_sorted_corpus("flickr30k", splits, examples)


def _assign_fixed_splits(ids: Collection[ImageId]) -> Splits:
    """Return `ids` divided into val, test and train, in the order of their hashes."""
    count = min(_MAX_HELD_OUT_IMAGES, max(1, len(ids) // 10))
    splits = {
        image_id: "val" if index < count else "test" if index < 2 * count else "train"
        for index, image_id in enumerate(sort_by_hash(ids))
    }
    source = f"captioner's fixed split of Flickr30k ({count} val and {count} test images), not Karpathy's"
    return Splits(splits, source, SplitGenerator(frozenset(ids), _assign_fixed_splits))
