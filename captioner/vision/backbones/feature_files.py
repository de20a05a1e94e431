"""Readers of the published file formats of bottom-up features. They hold one image's features in memory at a time."""

import base64
import logging
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np

from captioner.errors import UserError
from captioner.storage.cache import get_cache_directory, read_index, write_index
from captioner.storage.digests import compute_digest, compute_file_digests
from captioner.vision.pinning import require_path
from captioner.vision.region_file import RegionEntry, RegionFile, normalize_name

_TSV_NAME = re.compile(r".*\.tsv(\.\d+)?", re.IGNORECASE)  # Anderson's training set is X.tsv.0 and X.tsv.1
# The indices of the width and height columns, by column count: 6 in Anderson's files and 10 in LXMERT's.
_SIZE_COLUMNS = {6: (1, 2), 10: (2, 1)}
_MAX_LINE_BYTES = 2**27  # 100 boxes take 1.1 MB

log = logging.getLogger(__name__)


class EntryLocation(NamedTuple):
    """The position of one entry. `checksum` tells whether two entries with one name are identical."""

    file: Path
    offset: int
    box_count: int
    checksum: str


class FeatureFiles(RegionFile):
    """The entries in `files`. A subclass implements `compute_content_digest`, `_scan_entries` and `_load_entry`."""

    def __init__(self, path: Path, config_key: str, files: list[Path]) -> None:
        super().__init__(path, config_key)
        self.files = files

    def compute_content_digest(self) -> str:
        """Return a digest of all entries that does not depend on the directory of the files."""
        raise NotImplementedError

    def _scan_entries(self) -> Iterator[tuple[str, EntryLocation]]:
        """Yield the name and location of every entry."""
        raise NotImplementedError

    def _load_entry(self, location: EntryLocation) -> RegionEntry:
        """Return the entry at `location`, without validating it."""
        raise NotImplementedError

    @override
    def get_names(self) -> Collection[str]:
        return self._locations

    def get_max_box_count(self) -> int:
        """Return the largest number of boxes in any entry."""
        return max(location.box_count for locations in self._locations.values() for location in locations)

    def read_feature_width(self) -> int:
        """Return the width of the first entry's features."""
        name, locations = next(iter(self._locations.items()))
        features = self._load_valid_entry(name, locations[0]).features
        assert features is not None
        return features.shape[1]

    @override
    def read_entry(self, name: str) -> RegionEntry:
        first, *duplicates = self._locations[name]
        if conflict := next((location for location in duplicates if location.checksum != first.checksum), None):
            raise UserError(
                f"{name} has two different entries, in {first.file} and {conflict.file}. "
                f"Set {self.config_key} to a path that has only one of them."
            )
        return self._load_valid_entry(name, first)

    def _load_valid_entry(self, name: str, location: EntryLocation) -> RegionEntry:
        with _translate_errors(f"the entry for {name} in {location.file}"):
            boxes, size, features = entry = self._load_entry(location)
            assert features is not None
            if features.ndim != 2 or not features.size or boxes.shape != (len(features), 4):
                raise ValueError(f"its features have the shape {features.shape}, and its boxes {boxes.shape}")
            if not (np.isfinite(boxes).all() and np.isfinite(features).all() and min(size or [1]) > 0):
                raise ValueError("it has a value that is not finite, or an image size that is not positive")
        return entry

    @cached_property
    def _locations(self) -> dict[str, list[EntryLocation]]:
        locations = defaultdict(list)
        for name, location in self._scan_entries():
            locations[normalize_name(name)].append(location)
        if not locations:
            raise UserError(f"{self.path} holds no features. Download it again.")
        return dict(locations)


class TsvFiles(FeatureFiles):
    """One line per image: its id, width, height and box count, then its boxes and features as base64 of float32."""

    @override
    def compute_content_digest(self) -> str:
        return compute_digest(sorted(compute_file_digests(self.files)))

    @override
    def _scan_entries(self) -> Iterator[tuple[str, EntryLocation]]:
        for file, digest in zip(self.files, compute_file_digests(self.files), strict=True):
            for name, *fields in _get_cached_index(digest, partial(_index_lines, file)):
                yield name, EntryLocation(file, *fields)

    @override
    def _load_entry(self, location: EntryLocation) -> RegionEntry:
        with location.file.open("rb") as file:
            file.seek(location.offset)
            fields = file.readline().strip().split(b"\t")
        # Anderson's script, run in Python 3, writes b'...' around each of these.
        encoded_arrays = (field.removeprefix(b"b'").removesuffix(b"'") for field in fields[-2:])
        boxes, features = (
            np.frombuffer(base64.b64decode(text), "<f4").reshape(location.box_count, -1) for text in encoded_arrays
        )
        width, height = (float(fields[column]) for column in _SIZE_COLUMNS[len(fields)])
        return RegionEntry(boxes, (width, height), features)


class NpzFiles(FeatureFiles):
    """One file per image, in either of two layouts.

    ID.npz holds `x`, `bbox`, `image_w` and `image_h`; or X_att/ID.npz holds `feat`, and X_box/ID.npy the boxes.
    """

    @override
    def compute_content_digest(self) -> str:
        return compute_digest(sorted(zip((file.stem for file in self.files), self._checksums, strict=True)))

    @cached_property
    def _checksums(self) -> list[str]:
        """The digest of each file, followed by that of its box file if it has one."""
        box_files = [box_file for box_file in map(self._get_box_path, self.files) if box_file and box_file.exists()]
        box_digests = dict(zip(box_files, compute_file_digests(box_files), strict=True))
        return [
            digest + box_digests.get(self._get_box_path(file) or file, "")
            for file, digest in zip(self.files, compute_file_digests(self.files), strict=True)
        ]

    @override
    def _scan_entries(self) -> Iterator[tuple[str, EntryLocation]]:
        box_counts = _get_cached_index(compute_digest(self._checksums), lambda: list(map(_count_rows, self.files)))
        for file, box_count, checksum in zip(self.files, box_counts, self._checksums, strict=True):
            yield file.stem, EntryLocation(file, 0, box_count, checksum)

    @override
    def _load_entry(self, location: EntryLocation) -> RegionEntry:
        with np.load(location.file) as arrays:
            if "x" in arrays:
                size = (float(arrays["image_w"]), float(arrays["image_h"]))
                return RegionEntry(arrays["bbox"].astype(np.float32), size, arrays["x"].astype(np.float32))
            features = arrays["feat"].astype(np.float32)
        box_path = self._get_box_path(location.file)
        if box_path is None or not box_path.exists():
            raise UserError(
                f"{location.file} has no boxes. "
                f"Put it in a directory X_att, and its boxes in X_box/{location.file.stem}.npy."
            )
        return RegionEntry(np.load(box_path).astype(np.float32), None, features)

    @staticmethod
    def _get_box_path(file: Path) -> Path | None:
        """Return X_box/ID.npy for the `file` X_att/ID.npz, or None for a file in any other directory."""
        if not file.parent.name.endswith("_att"):
            return None
        return file.parent.with_name(f"{file.parent.name.removesuffix('_att')}_box") / f"{file.stem}.npy"


def open_feature_files(path: Path, config_key: str) -> FeatureFiles:
    """Return the reader of `path`, the value of `config_key`: one file, or a directory tree of TSV or npz files."""
    if not require_path(path, config_key).is_dir():
        return (NpzFiles if path.suffix == ".npz" else TsvFiles)(path, config_key, [path])
    files = sorted(file for file in path.rglob("*") if not file.name.startswith("."))
    tsv_files = [file for file in files if _TSV_NAME.fullmatch(file.name)]
    npz_files = [file for file in files if file.suffix == ".npz"]
    if bool(tsv_files) == bool(npz_files):
        raise UserError(
            f"{path} has {len(tsv_files)} TSV files and {len(npz_files)} npz files. "
            f"Set {config_key} to a directory with one format, such as the unpacked trainval or cocobu_att."
        )
    return TsvFiles(path, config_key, tsv_files) if tsv_files else NpzFiles(path, config_key, npz_files)


def _index_lines(path: Path) -> list[tuple[str, int, int, str]]:
    """Return the name, byte offset, box count and checksum of each entry of the TSV file `path`."""
    log.info("Indexing %s.", path)
    rows, offset = [], 0
    with path.open("rb", buffering=2**20) as file:
        for line_number, line in enumerate(iter(partial(file.readline, _MAX_LINE_BYTES), b""), start=1):
            fields = line.strip().split(b"\t")
            if fields != [b""] and fields[-1] != b"features":  # neither blank nor a header
                with _translate_errors(f"line {line_number} of {path}"):
                    if len(fields) not in _SIZE_COLUMNS:
                        raise ValueError(
                            f"it has {len(fields)} columns, not image_id, image_w, image_h, num_boxes, boxes, features"
                        )
                    checksum = str(zlib.crc32(fields[-1], zlib.crc32(fields[-2])))
                    rows.append((fields[0].decode("utf-8-sig"), offset, int(fields[-3]), checksum))
            offset += len(line)
    return rows


def _count_rows(path: Path) -> int:
    """Return the number of feature rows in the npz file `path`. Only the array's header is decompressed."""
    with _translate_errors(str(path)), zipfile.ZipFile(path) as archive:
        member = next((name for name in ("x.npy", "feat.npy") if name in archive.namelist()), None)
        if member is None:
            raise ValueError("it has neither 'x' nor 'feat'")
        with archive.open(member) as file:
            np.lib.format.read_magic(file)
            row_count, *_ = np.lib.format.read_array_header_1_0(file)[0]
    return row_count


def _get_cached_index(digest: str, build_index: Callable[[], Any]) -> Any:
    """Return `build_index()`, cached under the files' `digest`. A damaged or read-only cache is bypassed."""
    index_path = get_cache_directory() / "indexes-2" / f"{digest}.index"
    if (index := read_index(index_path)) is None:
        write_index(index_path, index := build_index())
    return index


@contextmanager
def _translate_errors(subject: str) -> Iterator[None]:
    """Raise a `UserError` that names `subject` for any error that a malformed file causes."""
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {subject}: {str(error).rstrip('.')}. Use complete, unpacked files of bottom-up features."
        ) from error
