"""Detection of unusable examples, and the length limits of captions and sentences."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import PIL

from captioner.data.corpus import SERVER, Example
from captioner.errors import UserError
from captioner.storage.digests import compute_digest, map_files_cached
from captioner.text.vocabulary import split_words
from captioner.vision import images

MAX_WORDS = 256
MAX_CHARACTERS = 4000
MISSING_FILE = "the file is missing"


class Fault(NamedTuple):
    """The `reason` why the example with the image `path` is unusable."""

    path: Path
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def find_faults(examples: Sequence[Example], decode_images: bool) -> list[Fault]:
    """Return one fault for each of `examples` that is unusable.

    The images are decoded if `decode_images` is true, and also if there is any other fault, so that the user gets
    one complete list.
    """
    reasons = {example.path: reason for example in examples if (reason := _find_metadata_fault(example))}
    if decode_images or reasons:
        reasons |= _find_decoding_faults([example.path for example in examples if example.path not in reasons])
    return [Fault(example.path, reasons[example.path]) for example in examples if example.path in reasons]


def split_user_sentence(sentence: str) -> list[str]:
    """Return the words of `sentence`, or raise `UserError` if it exceeds the length limits of a corpus's captions."""
    if violation := _describe_length_violation(sentence):
        raise UserError(f"The sentence has {violation}. Shorten it.")
    return split_words(sentence)


def _find_metadata_fault(example: Example) -> str | None:
    """Return the reason why `example` is unusable, if one is evident without decoding its image."""
    if not os.path.isfile(example.path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        return MISSING_FILE
    if not example.captions and example.split != SERVER:
        return "it has no caption"
    violations = map(_describe_length_violation, example.captions)
    return next((f"a caption has {violation}" for violation in violations if violation), None)


def _describe_length_violation(text: str) -> str | None:
    if len(text) > MAX_CHARACTERS:
        return f"{len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
    if len(text) > MAX_WORDS and (word_count := len(split_words(text))) > MAX_WORDS:
        return f"{word_count} words, and the limit is {MAX_WORDS}"
    return None


def _find_decoding_faults(paths: list[Path]) -> dict[Path, str]:
    """Return the reason for each of `paths` that fails to decode.

    A success is cached until the file changes. A failure is retried, because its cause may be transient.
    """
    cache_name = f"sound-{compute_digest([PIL.__version__, images.MAX_PIXELS, images.FORMATS])[:8]}"
    results = map_files_cached(cache_name, lambda path: images.find_image_error(path) is None, paths)
    failed_paths = [path for path, is_decodable in zip(paths, results, strict=True) if not is_decodable]
    return {path: error.reason for path in failed_paths if (error := images.find_image_error(path))}
