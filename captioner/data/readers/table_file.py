"""A table of image names and captions: CSV, TSV, JSON Lines or a JSON list."""

import csv
import io
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from captioner.data.readers.columns import ColumnIndices, ColumnNames
from captioner.data.readers.list_cells import parse_list_cell
from captioner.data.readers.records import (
    clean_captions,
    normalize_unicode,
    read_numbered_lines,
    reject_invalid_entries,
)
from captioner.data.split_names import parse_split_name
from captioner.errors import UserError
from captioner.metrics.annotation_flags import is_flagged
from captioner.storage.files import read_text
from captioner.vision.image_files import IMAGE_SUFFIXES

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
# One row of Kaggle's Flickr30k table lacks the delimiter after its comment number.
_KAGGLE_FLICKR30K_HEADER = ["image_name", "comment_number", "comment"]
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".zip", ".gz")
# Numbers stay strings, to keep their spelling. NaN, which pandas writes for an empty cell, becomes None.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode

# A row's location, the table's column indices, and the row's cells.
_RawRow = tuple[str, ColumnIndices, list[Any]]


class Row(NamedTuple):
    """One parsed row. `location` identifies it in error messages, such as "line 3"."""

    location: str
    image: str
    captions: tuple[str, ...]
    split: str | None
    prompt: str | None


class _Header(NamedTuple):
    first_line: int  # from 1
    last_line: int  # A quoted cell may span lines.
    delimiter: str
    cells: list[str]


def read_table_file(path: Path, column_names: ColumnNames) -> list[Row]:
    """Return the rows of the table `path` that are neither empty nor flagged, using the columns `column_names`.

    Raise one `UserError` that lists the invalid rows by line.
    """
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise UserError(f"{path} is not a text table. Save it as CSV in UTF-8, or as JSON Lines.")
    problems: list[str] = []
    is_json = path.suffix.lower() in _JSON_SUFFIXES
    read_raw_rows = _read_json_rows if is_json else _read_csv_rows
    rows = []
    for location, columns, cells in read_raw_rows(path, column_names, problems):
        if is_flagged({flag: cells[index] for flag, index in columns.flags.items()}):
            continue
        try:
            rows.append(_parse_row(location, columns, cells))
        except ValueError as error:
            problems.append(f"{location}: {error}")
    csv_syntax = 'a cell that holds the delimiter or a quote must be quoted, with each " inside it doubled'
    syntax = "each entry must be one JSON object" if is_json else csv_syntax
    reject_invalid_entries(path, problems, f"each row must have an image and a caption, and {syntax}")
    if not rows:
        raise UserError(f"{path} has no rows. Add a row for each caption.")
    return rows


def _parse_row(location: str, columns: ColumnIndices, cells: Sequence[Any]) -> Row:
    image = _require_text(cells[columns.image])
    if not image:
        raise ValueError("it names no image")
    caption_cells = (cells[index] for index in columns.captions)
    caption_lists = (cell if isinstance(cell, list) else parse_list_cell(_require_text(cell)) for cell in caption_cells)
    captions = clean_captions(_require_text(caption) for caption_list in caption_lists for caption in caption_list)
    split = "" if columns.split is None else _require_text(cells[columns.split])
    if split and not parse_split_name(split):
        raise ValueError(f"the split {split!r:.40} is not train, val or test (data.split_column=none ignores splits)")
    prompt = None if columns.prompt is None else normalize_unicode(_require_text(cells[columns.prompt]))
    return Row(location, image, captions, parse_split_name(split), prompt or None)


def _require_text(cell: object) -> str:
    """Return `cell` stripped, with None as the empty string. Raise `ValueError` if it is of another type."""
    if not isinstance(cell, str | None):
        raise ValueError(f"{reprlib.repr(cell):.60} is not text")
    return (cell or "").strip()


def _read_json_rows(path: Path, column_names: ColumnNames, problems: list[str]) -> Iterator[_RawRow]:
    """Yield the rows of `path`, with the union of their keys as the header. Append syntax errors to `problems`."""
    records = list(_read_json_records(path, problems))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if records:
        columns = _require_columns(path, records[0][0], column_names, header)
        for location, record in records:
            yield location, columns, [record.get(key) for key in header]


def _read_json_records(path: Path, problems: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    text = read_text(path)
    is_list = text.lstrip().startswith("[")
    for line_number, document in [(1, text)] if is_list else read_numbered_lines(path):
        try:
            content = _decode_json(document)
        except json.JSONDecodeError as error:
            problems.append(f"line {line_number + error.lineno - 1}: it is not JSON ({error.msg})")
            continue
        except RecursionError:
            problems.append(f"line {line_number}: its JSON is nested too deeply")
            continue
        for entry_number, record in enumerate(content if is_list else [content], start=1):
            location = f"entry {entry_number}" if is_list else f"line {line_number}"
            if not isinstance(record, dict):
                problems.append(f"{location}: it is not an object")
            elif any(record.values()):
                yield location, record


def _read_csv_rows(path: Path, column_names: ColumnNames, problems: list[str]) -> Iterator[_RawRow]:
    """Yield the rows of `path`, padded to the header's length. Append syntax errors to `problems`."""
    lines = io.StringIO(read_text(path)).readlines()
    first_line, last_line, delimiter, header = _find_header(path, lines, column_names)
    columns = _require_columns(path, f"line {first_line}", column_names, header)
    min_cell_count = 1 + max(columns.image, columns.captions[0], columns.split or 0)
    records = list(_parse_csv_records(lines, last_line, delimiter, csv.QUOTE_MINIMAL))
    if delimiter in "\t|" and any(isinstance(cells, str) for _, cells in records):
        # With these delimiters, spreadsheets quote cells and most scripts do not. Unbalanced quotes must be literal.
        records = list(_parse_csv_records(lines, last_line, delimiter, csv.QUOTE_NONE))
    for line_number, cells in records:
        location = f"line {line_number}"
        if isinstance(cells, str):
            problems.append(f"{location}: {cells}")
        elif not (trimmed := _trim_cells(cells)) or trimmed == header:  # Concatenated files repeat their header.
            continue
        elif (
            header == _KAGGLE_FLICKR30K_HEADER
            and len(trimmed) == 2
            and (match := re.fullmatch(r"(\d) +(.+)", trimmed[1]))
        ):
            yield location, columns, [trimmed[0], *match.groups()]
        elif len(trimmed) > len(header) or len(cells) < min_cell_count:
            problems.append(f"{location}: the header has {len(header)} cells, and this row {len(trimmed)}")
        else:
            yield location, columns, cells + [""] * (len(header) - len(cells))


def _find_header(path: Path, lines: list[str], column_names: ColumnNames) -> _Header:
    """Return the first row of `lines` that names both an image column and a caption column.

    If there is none, return the first row with several cells, so that the caller's error message can list them.
    """
    candidates = []
    for start in range(min(len(lines), _HEADER_SEARCH_LINES)):
        for delimiter in _DELIMITERS:
            reader = csv.reader(lines[start : start + _HEADER_SEARCH_LINES], delimiter=delimiter, skipinitialspace=True)
            try:
                cells = _trim_cells(next(reader))
            except csv.Error:
                continue
            candidates.append(_Header(start + 1, start + reader.line_num, delimiter, cells))
            if len(cells) > 1 and column_names.is_header(cells):
                return candidates[-1]
    fallback = max(candidates, key=lambda candidate: min(len(candidate.cells), 2), default=None)
    if fallback is None or not fallback.cells:
        raise UserError(f"{path} is empty. Add the header image,caption and a row for each caption.")
    if len(fallback.cells) < 2 or any(Path(cell).suffix.lower() in IMAGE_SUFFIXES for cell in fallback.cells):
        raise UserError(
            f"{path}, line {fallback.first_line}: there is no header. Add one above it, such as image,caption."
        )
    return fallback


def _parse_csv_records(
    lines: list[str], start: int, delimiter: str, quoting: Any
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield for each record in `lines[start:]` its first line number, and either its cells or an error message."""
    body = (line.rstrip(" \n") + "\n" for line in lines[start:])
    reader = csv.reader(body, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    suffix_pattern = "|".join(map(re.escape, IMAGE_SUFFIXES))
    embedded_row = re.compile(rf"\n.*({suffix_pattern}) *({re.escape(delimiter)}|$)", re.IGNORECASE)
    while (line_number := start + reader.line_num + 1) <= len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            yield line_number, f"a quote is misplaced or never closed, or a cell is too large ({error})"
        else:
            spans_rows = any("\n" in cell and embedded_row.search(cell) for cell in cells)
            yield line_number, "a quote that opens here encloses the following rows" if spans_rows else cells


def _trim_cells(cells: list[str]) -> list[str]:
    """Return `cells` stripped, without the trailing empty cells with which spreadsheets pad a row."""
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _require_columns(path: Path, location: str, column_names: ColumnNames, header: list[str]) -> ColumnIndices:
    try:
        return column_names.find_indices(header)
    except ValueError as error:
        raise UserError(f"{path}, {location}: {error}.") from error
