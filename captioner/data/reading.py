"""From a `data` config to a validated corpus."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from captioner.data.corpus import SERVER, Corpus, Example
from captioner.data.duplicates.regrouping import keep_copies_together
from captioner.data.exclusion import exclude_listed_images
from captioner.data.readers.layout import make_absolute
from captioner.data.validation import MISSING_FILE, Fault, find_faults
from captioner.errors import UserError, format_list
from captioner.registry import ComponentSpec, as_dict, build_component, check_type

_MAX_LISTED_FAULTS = 200

log = logging.getLogger(__name__)


def read_corpus(spec: ComponentSpec, *, trust_code: bool = False) -> Corpus:
    """Return the validated corpus that `spec`, a `data` config section or a mapping of its keys, describes.

    Raise one `UserError` that lists the faulty examples. If `spec` sets `skip_bad`, remove them instead and count them
    in `Corpus.skipped`. `trust_code` allows a reader class from another package.
    """
    corpus, faults = read_with_faults(spec, trust_code=trust_code)
    if not faults:
        return corpus
    image_count = len(corpus.examples)
    message = (
        f"{len(faults)} of the {image_count} images of {corpus.name} cannot be used:\n"
        f"{format_list(faults, _MAX_LISTED_FAULTS)}"
    )
    if _is_server_corpus(corpus) or len(faults) == image_count:
        raise UserError(f"{message}\nFix them, or unpack the images again.")
    if not as_dict(spec).get("skip_bad"):
        raise UserError(f"{message}\nFix them, or set data.skip_bad=true or data.exclude=FILE.")
    log.warning("%s\nThey are skipped because data.skip_bad=true.", message)
    return remove_faulty_examples(corpus, faults)


def read_with_faults(spec: ComponentSpec, *, trust_code: bool = False) -> tuple[Corpus, list[Fault]]:
    """Return the corpus that `spec` describes, without the images that its `exclude` lists, and its faults.

    The faulty examples stay in the corpus. The parameters are those of `read_corpus`.
    """
    reader_spec = as_dict(spec)
    exclusion_file = reader_spec.pop("exclude", None)
    skip_bad, verify = reader_spec.pop("skip_bad", False), reader_spec.pop("verify", False)
    check_type("data.skip_bad", skip_bad, bool)
    check_type("data.verify", verify, bool)
    try:
        corpus: Corpus = build_component("data", reader_spec, trust_code=trust_code).read()
        if not corpus.examples:
            raise UserError(f"{corpus.name} has no images. Check the data options and the files that they name.")
        corpus = keep_copies_together(corpus)
        # An evaluation server requires every image, including those that the run excluded from training.
        if exclusion_file is not None and not _is_server_corpus(corpus):
            corpus = exclude_listed_images(corpus, make_absolute(exclusion_file))
        _require_unique(corpus, "ids", lambda example: example.id)
        _require_unique(corpus, "image files", lambda example: str(example.path))
        faults = find_faults(corpus.examples, decode_images=skip_bad or verify)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error
    if sum(fault.reason == MISSING_FILE for fault in faults) == len(corpus.examples):
        raise UserError(
            f"All {len(faults)} image files of {corpus.name} are missing:\n{format_list(faults, 3)}\n"
            "Set data.root to their directory, or unpack the images there."
        )
    return corpus, faults


def remove_faulty_examples(corpus: Corpus, faults: list[Fault]) -> Corpus:
    """Return `corpus` without the examples that `faults` name, and with their number as `skipped`."""
    faulty_paths = {fault.path for fault in faults}
    examples = tuple(example for example in corpus.examples if example.path not in faulty_paths)
    return replace(corpus, examples=examples, skipped=len(faulty_paths))


def _is_server_corpus(corpus: Corpus) -> bool:
    return all(example.split == SERVER for example in corpus.examples)


def _require_unique(corpus: Corpus, description: str, get_key: Callable[[Example], Hashable]) -> None:
    splits_by_key = defaultdict(list)
    for example in corpus.examples:
        splits_by_key[get_key(example)].append(example.split)
    duplicates = [f"{key} (in {' and '.join(splits)})" for key, splits in splits_by_key.items() if len(splits) > 1]
    if duplicates:
        raise UserError(
            f"These {description} occur more than once in {corpus.name}:\n{format_list(duplicates)}\n"
            "Each image must have one id and one entry, in one split."
        )
