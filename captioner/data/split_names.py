"""The split that a table cell, a directory name or a file name stands for.

The keywords and separators are those of `datasets/data_files.py` in Hugging Face's `datasets`. Unlike there, letter
case is ignored, `restval` is a keyword, and no image is in two splits or silently in none.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePath

_SPLIT_BY_PLAIN_NAME = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_BY_KEYWORD = _SPLIT_BY_PLAIN_NAME | dict.fromkeys(("eval", "evaluation"), "test")
_SEPARATORS = re.compile(r"[-._ 0-9]+")
# For names such as `train_val_images` and `test-dev2017`.
_SPLIT_BY_COMBINATION = {frozenset({"train", "val"}): "train", frozenset({"val", "test"}): "test"}


def parse_split_name(name: str) -> str | None:
    """Return the split that the keywords in `name` stand for, or None if they stand for none or for several."""
    splits = _find_keyword_splits(name)
    return next(iter(splits)) if len(splits) == 1 else None


def find_plain_split(directories: Sequence[str]) -> str | None:
    """Return the split of the outermost of `directories` whose whole name is a split's, such as `train`."""
    return next(filter(None, (_SPLIT_BY_PLAIN_NAME.get(name.lower()) for name in directories)), None)


def infer_splits(relative_paths: Mapping[Path, PurePath], written_paths: Mapping[Path, PurePath]) -> dict[Path, str]:
    """Return the split of each image whose path names one.

    `relative_paths` holds each image's path below the root, and `written_paths` its path as a table spells it.
    Directories that all images share count only if nothing below them divides the images. File names count only if no
    directory does and they divide all images, since `train_3.jpg` may show a train.
    """
    directory_splits = _drop_unnamed({image: _find_split(path.parts[:-1]) for image, path in relative_paths.items()})
    candidates = [_find_splits_below_common_directory(paths) for paths in (relative_paths, written_paths)]
    if not directory_splits:
        candidates.append(_drop_unnamed({image: parse_split_name(path.stem) for image, path in relative_paths.items()}))
    for splits in candidates:
        if len(splits) == len(relative_paths) and len(set(splits.values())) > 1:
            return splits
    return directory_splits


def _find_splits_below_common_directory(paths: Mapping[Path, PurePath]) -> dict[Path, str]:
    levels = zip(*(path.parts[:-1] for path in paths.values()), strict=False)
    depth = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))
    return _drop_unnamed({image: _find_split(path.parts[depth:-1]) for image, path in paths.items()})


def _find_split(directories: Sequence[str]) -> str | None:
    """Return the split of `directories`. A plain name outranks a keyword, and an outer directory an inner one."""
    keyword_splits = map(parse_split_name, directories)
    combined_splits = (_SPLIT_BY_COMBINATION.get(_find_keyword_splits(name)) for name in directories)
    return (
        find_plain_split(directories)
        or next(filter(None, keyword_splits), None)
        or next(filter(None, combined_splits), None)
    )


def _find_keyword_splits(name: str) -> frozenset[str]:
    return frozenset(filter(None, map(_SPLIT_BY_KEYWORD.get, _SEPARATORS.split(name.lower()))))


def _drop_unnamed(splits: Mapping[Path, str | None]) -> dict[Path, str]:
    return {image: split for image, split in splits.items() if split}
