"""Normalization, ordering and validation of records, so that a corpus depends only on its files' content."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from captioner.data.corpus import SERVER, SPLITS, Corpus, Example, ImageId, Splits
from captioner.errors import UserError, format_list
from captioner.storage.files import read_text


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number, from 1, and the stripped text of each non-blank line of `path`."""
    # `splitlines` would also break at form feeds and Unicode separators inside a caption.
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if stripped := line.strip():
            yield line_number, stripped


def clean_captions(captions: Iterable[str]) -> tuple[str, ...]:
    """Return the non-blank `captions` in Unicode NFC, with each run of whitespace collapsed to one space."""
    return tuple(filter(None, (" ".join(normalize_unicode(caption).split()) for caption in captions)))


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC, where a letter and its accent are one character. macOS often writes them as two."""
    return unicodedata.normalize("NFC", text)


def get_id_sort_key(record_id: ImageId) -> tuple[bool, ImageId]:
    """Return a sort key for `record_id` that puts integers before strings, since one file may have both."""
    return isinstance(record_id, str), record_id


def build_sorted_corpus(name: str, source: str | Splits, examples: Iterable[Example]) -> Corpus:
    """Return the corpus `name` of `examples`, sorted by split and id.

    `source` is their `Splits`, or a description of splits that the data set assigns.
    """
    split_order = (*SPLITS, SERVER)
    ordered = sorted(examples, key=lambda example: (split_order.index(example.split), get_id_sort_key(example.id)))
    if isinstance(source, str):
        return Corpus(name, source, tuple(ordered))
    return Corpus(name, source.source, tuple(ordered), generator=source.generator)


def find_field_problem(record: object, **field_types: type | tuple[type, ...]) -> str | None:
    """Return a phrase for why the JSON value `record` is not an object with `field_types`, or None if it is one."""
    if not isinstance(record, dict):
        return "is not an object"
    for name, types in field_types.items():
        if name not in record:
            return f"has no '{name}'"
        if not isinstance(record[name], types):
            return f"has {record[name]!r:.60} as its '{name}'"
    return None


def reject_invalid_entries(path: Path, problems: list[str], hint: str) -> None:
    """Raise one `UserError` that lists the `problems` of the file `path`, if any. `hint` says how to fix them."""
    if problems:
        raise UserError(f"{path} has entries that cannot be read:\n{format_list(problems)}\nFix them: {hint}.")
