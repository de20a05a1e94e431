"""The identifiers in a checkpoint's `trained_on`, and the recognition of images by them.

An image is identified by its file digest, by its aliases, and by `HASH_NAME:DIGEST_PREFIX:PERCEPTUAL_HASH`.
"""

import re
from collections.abc import Sequence, Set
from itertools import compress
from pathlib import Path
from typing import Protocol

from captioner.data.duplicates.perceptual_hash import COLOR_BYTES, HASH_BITS, HASH_NAME, compute_file_hashes
from captioner.data.duplicates.search import find_duplicates
from captioner.data.reading import read_with_faults, remove_faulty_examples
from captioner.errors import UserError
from captioner.registry import ComponentSpec, as_dict
from captioner.storage.digests import compute_file_digests

_PREFIX_LENGTH = 8
_HASH_IDENTIFIER = re.compile(
    rf"{HASH_NAME}:(\w+):((?:[0-9a-f]{{{HASH_BITS // 4}}}(?:[0-9a-f]{{{2 * COLOR_BYTES}}})?)?)"
)


class ImageRecord(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...


def build_identifiers(images: Sequence[ImageRecord], digests: Sequence[str]) -> set[str]:
    """Return every identifier of `images`, whose file digests are `digests`."""
    hashes = zip(digests, compute_file_hashes([image.path for image in images]), strict=True)
    return {
        *digests,
        *(alias for image in images for alias in image.aliases),
        *(f"{HASH_NAME}:{digest[:_PREFIX_LENGTH]}:{image_hash}" for digest, image_hash in hashes),
    }


def match_exactly(images: Sequence[ImageRecord], digests: Sequence[str], trained_on: Set[str]) -> list[bool]:
    """Return for each of `images` whether `trained_on` holds its file digest, from `digests`, or one of its aliases."""
    return [not trained_on.isdisjoint((digest, *image.aliases)) for image, digest in zip(images, digests, strict=True)]


def match_perceptually(
    images: Sequence[ImageRecord], trained_on: Set[str], available_images: Sequence[ImageRecord]
) -> list[bool]:
    """Return for each of `images` whether it is a near-duplicate of an image in `trained_on`.

    A checkpoint may hold digests without perceptual hashes. The hashes are then computed from those of
    `available_images` that it was trained on.
    """
    if not trained_on:
        return [False] * len(images)
    if _lacks_hashes(trained_on):
        trained_on = _add_hashes(trained_on, available_images)
    known_hashes = [match[2] for match in map(_HASH_IDENTIFIER.fullmatch, trained_on) if match]
    return find_duplicates(compute_file_hashes([image.path for image in images]), known_hashes)


def recover_hashes(trained_on: Set[str], data_config: ComponentSpec) -> Set[str]:
    """Return `trained_on` with the perceptual hashes that it lacks, if the training data `data_config` is readable."""
    options = as_dict(data_config)
    if options["kind"] == "scenes" or not _lacks_hashes(trained_on):  # A scene's alias identifies it at any size.
        return trained_on
    try:
        corpus = remove_faulty_examples(*read_with_faults({**options, "verify": False, "skip_bad": False}))
        return _add_hashes(trained_on, corpus.examples)
    except UserError:
        return trained_on


def _lacks_hashes(trained_on: Set[str]) -> bool:
    """Return whether any file digest in `trained_on`, which is an identifier without a colon, has no hash."""
    hashed_prefixes = {name.split(":")[1] for name in trained_on if name.startswith(f"{HASH_NAME}:")}
    return any(":" not in name and name[:_PREFIX_LENGTH] not in hashed_prefixes for name in trained_on)


def _add_hashes(trained_on: Set[str], images: Sequence[ImageRecord]) -> set[str]:
    """Return `trained_on` with every identifier of those of `images` that it names."""
    digests = compute_file_digests([image.path for image in images])
    is_seen = match_exactly(images, digests, trained_on)
    return {*trained_on, *build_identifiers(list(compress(images, is_seen)), list(compress(digests, is_seen)))}
