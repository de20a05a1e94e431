"""The URLs and checksums of the public data sets' archives, and their download."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile, ZipInfo

from captioner.errors import UserError, format_list
from captioner.storage.overwriting import check_output_path

_FLICKR8K = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
_COCO = "http://images.cocodataset.org"  # Its TLS certificate is for another host; the checksums ensure integrity.

log = logging.getLogger(__name__)


class Archive(NamedTuple):
    """A zip file. `checksum` has the form `ALGORITHM:HEX_DIGEST`."""

    url: str
    checksum: str


_KARPATHY = Archive(
    "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
    "sha256:4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
)
ARCHIVES: dict[str, Sequence[Archive]] = {
    "flickr8k": [
        Archive(f"{_FLICKR8K}/Flickr8k_text.zip", "md5:bf6c1abcb8e4a833b7f922104de18627"),
        Archive(f"{_FLICKR8K}/Flickr8k_Dataset.zip", "md5:f18a1e2920de5bd84dae7cf08ec78978"),
    ],
    "coco": [
        _KARPATHY,
        Archive(f"{_COCO}/annotations/annotations_trainval2014.zip", "md5:0a379cfc70b0e71301e0f377548639bd"),
        Archive(f"{_COCO}/zips/val2014.zip", "md5:a3d79f5ed8d289b7a7554ce06a5782b3"),
        Archive(f"{_COCO}/zips/train2014.zip", "md5:0da8c0bd3d6becc4dcb32757491aca88"),
    ],
    "karpathy": [_KARPATHY],
}


def download_archive(archive: Archive, directory: Path, overwrite: bool = False) -> None:
    """Download `archive` into `directory`, unless a copy with its checksum is there, and unpack it there.

    Without `overwrite`, raise `UserError` instead of replacing a file that has different content.
    """
    import pooch
    import requests

    name = archive.url.rpartition("/")[2]
    algorithm, _, checksum = archive.checksum.partition(":")
    check_output_path(directory / name, lambda path: pooch.file_hash(path, algorithm) == checksum, overwrite)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        path = pooch.retrieve(archive.url, archive.checksum, name, directory, progressbar=True)
    except requests.RequestException as error:
        raise UserError(
            f"Cannot download {archive.url}: {error}. Retry, or put the file in {directory} and rerun the command."
        ) from error
    except ValueError as error:
        raise UserError(
            f"The download of {archive.url} does not have the checksum {archive.checksum}, and was deleted. Retry, "
            f"or put an intact copy in {directory} and rerun the command."
        ) from error
    log.info("Unpacking %s", path)
    with ZipFile(path) as zip_file:
        members = [member for member in zip_file.infolist() if not member.filename.startswith("__MACOSX/")]
        conflicts = [
            member.filename for member in members if not overwrite and _is_modified(zip_file, member, directory)
        ]
        if conflicts:
            raise UserError(
                f"These files in {directory} differ from those in {name}:\n{format_list(conflicts)}\n"
                "Move them, choose another directory, or pass --overwrite to replace them."
            )
        zip_file.extractall(directory, members)  # pooch's own extraction would keep a truncated file.


def _is_modified(zip_file: ZipFile, member: ZipInfo, directory: Path) -> bool:
    """Return whether `directory` has a file for `member` that is neither its content nor an interrupted copy of it."""
    path = directory / member.filename
    if member.is_dir() or not path.is_file():
        return False
    with path.open("rb") as actual, zip_file.open(member) as expected:
        while block := actual.read(1 << 20):
            if block != expected.read(len(block)):
                return True
    return False
