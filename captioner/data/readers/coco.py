"""COCO Captions (Chen et al., 2015), in the directory layouts of 2014 and 2017."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from captioner.data.corpus import SERVER, Corpus, Example, ImageId, SplitGenerator, Splits
from captioner.data.readers.coco_file import read_coco_file
from captioner.data.readers.coco_server import SERVER_SETS
from captioner.data.readers.layout import find_path, make_absolute, require_path
from captioner.data.readers.records import build_sorted_corpus
from captioner.data.splits import read_karpathy_splits, sort_by_hash
from captioner.errors import UserError
from captioner.registry import register

_YEARS = (2014, 2017)
_MAX_VAL_IMAGES = 5000


@register("data", "coco")
class CocoReader:
    """Reads COCO from `root`. The splits come from `dataset_coco.json` if `root` has it, and else from a fixed rule.

    `year` is required only if `root` holds both releases. `server` names an image set, such as `test2014`, that is
    read alone and without captions, because val2014 is also in the other splits and an image may be in only one.
    """

    def __init__(self, root: str | Path, year: int | None = None, server: str | bool | None = None) -> None:
        if server and server not in tuple(SERVER_SETS):
            raise UserError(f"data.server must be an image set, not {server}. Choose from: {', '.join(SERVER_SETS)}.")
        if year is not None and year not in _YEARS:
            raise UserError(f"data.year must be 2014 or 2017, not {year}.")
        self.root = make_absolute(root)
        self.year = year
        self.server = server

    def read(self) -> Corpus:
        if self.server:
            return self._read_server_set(str(self.server))
        year = self.year or self._detect_year()
        image_sets = [f"train{year}", f"val{year}"]
        archive = f"annotations_trainval{year}.zip"
        caption_files = [
            require_path(self.root, _list_caption_paths(image_set), f"the captions of {image_set}", archive)
            for image_set in image_sets
        ]
        directories = [self._require_image_directory(image_set) for image_set in image_sets]
        train_images, val_images = (read_coco_file(file) for file in caption_files)
        train_ids, val_ids = ([image.id for image in images] for images in (train_images, val_images))
        karpathy_splits = read_karpathy_splits(self.root, "coco", {*train_ids, *val_ids})
        splits = karpathy_splits or _assign_fixed_splits(train_ids, year, val_ids)
        examples = [
            Example(image.id, directory / image.name, image.captions, splits.by_id[image.id], image.aliases)
            for directory, images in zip(directories, (train_images, val_images), strict=True)
            for image in images
            if image.id in splits.by_id
        ]
        return build_sorted_corpus(f"coco{year}", splits, examples)

    def _read_server_set(self, image_set: str) -> Corpus:
        file_name, archive_stem, directory_name = SERVER_SETS[image_set]
        candidates = _list_annotation_paths(file_name, archive_stem)
        file = require_path(self.root, candidates, f"the list of {image_set}", f"{archive_stem}.zip")
        directory = self._require_image_directory(directory_name)
        images = read_coco_file(file, with_captions=False)
        examples = [Example(image.id, directory / image.name, (), SERVER, image.aliases) for image in images]
        return build_sorted_corpus(f"coco-{image_set}", f"every image in {file_name}", examples)

    def _require_image_directory(self, image_set: str) -> Path:
        candidates = _list_image_directories(image_set)
        return require_path(self.root, candidates, f"the images of {image_set}", f"{image_set}.zip")

    def _detect_year(self) -> int:
        years = [year for year in _YEARS if find_path(self.root, _list_caption_paths(f"train{year}"))]
        if not years:
            raise UserError(
                f"Cannot find annotations/captions_train2014.json or captions_train2017.json in {self.root}. "
                "Unpack annotations_trainval2014.zip or annotations_trainval2017.zip there, or correct data.root."
            )
        years = [year for year in years if find_path(self.root, _list_image_directories(f"train{year}"))] or years
        if len(years) > 1:
            raise UserError(f"{self.root} holds both releases of COCO. Set data.year=2014 or data.year=2017.")
        return years[0]


def _list_caption_paths(image_set: str) -> list[str]:
    return _list_annotation_paths(f"captions_{image_set}.json", f"annotations_trainval{image_set[-4:]}")


def _list_annotation_paths(file_name: str, archive_stem: str) -> list[str]:
    return [f"annotations/{file_name}", f"{archive_stem}/annotations/{file_name}", file_name]


def _list_image_directories(image_set: str) -> list[str]:
    return [f"{image_set}/{image_set}", image_set, f"images/{image_set}"]


def _assign_fixed_splits(train_ids: Collection[ImageId], year: int, val_ids: Collection[ImageId]) -> Splits:
    """Return `train_ids` as train, and `val_ids` divided into val and test in the order of their hashes."""
    val_count = min(_MAX_VAL_IMAGES, len(val_ids) // 2)
    test_count = len(val_ids) - val_count
    splits = dict.fromkeys(train_ids, "train")
    for index, image_id in enumerate(sort_by_hash(val_ids)):
        splits[image_id] = "val" if index < val_count else "test"
    source = f"captioner's fixed split of val{year} ({val_count} val and {test_count} test images), not Karpathy's"
    return Splits(splits, source, SplitGenerator(frozenset(val_ids), partial(_assign_fixed_splits, train_ids, year)))
