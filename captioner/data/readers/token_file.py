"""Flickr8k's and Flickr30k's captions: `IMAGE#NUMBER<tab>CAPTION` on each line, or in Kaggle's copies a table."""

import re
from collections import defaultdict
from pathlib import Path

from captioner.data.readers.columns import ColumnNames
from captioner.data.readers.layout import KAGGLE_TABLES
from captioner.data.readers.records import clean_captions, read_numbered_lines, reject_invalid_entries
from captioner.data.readers.table_file import read_table_file
from captioner.errors import UserError

_ROW = re.compile(r"(?P<image>[^\t#]+)#(?P<number>\d+)\s+(?P<caption>[^\t]+)")


def read_flickr_captions(path: Path) -> dict[str, tuple[str, ...]]:
    """Return the captions by image name from `path`, which is a token file or one of Kaggle's tables."""
    if path.name not in KAGGLE_TABLES:
        return read_token_file(path)
    captions: dict[str, tuple[str, ...]] = {}
    for row in read_table_file(path, ColumnNames()):
        captions[row.image] = captions.get(row.image, ()) + row.captions
    return captions


def read_token_file(path: Path) -> dict[str, tuple[str, ...]]:
    """Return the captions by image name from the token file `path`, sorted by caption number."""
    numbered_captions: dict[str, dict[int, str]] = defaultdict(dict)
    problems = []
    for line_number, line in read_numbered_lines(path):
        match = _ROW.fullmatch(line)
        if match is None:
            problems.append(f"line {line_number}: {line[:80]!r}")
        elif int(match["number"]) in numbered_captions[match["image"]]:
            problems.append(f"line {line_number}: {match['image']}#{match['number']} is a duplicate")
        else:
            numbered_captions[match["image"]][int(match["number"])] = match["caption"]
    reject_invalid_entries(path, problems, "each line must have only IMAGE#NUMBER, a tab and a caption")
    if not numbered_captions:
        raise UserError(f"{path} is empty. Unpack or download it again.")
    return {name: clean_captions(rows[number] for number in sorted(rows)) for name, rows in numbered_captions.items()}
