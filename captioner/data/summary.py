"""The statistics of a corpus that `captioner check` reports."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from captioner.data.corpus import Corpus, Example
from captioner.data.duplicates.perceptual_hash import compute_file_hashes
from captioner.data.duplicates.search import group_duplicates
from captioner.data.reading import remove_faulty_examples
from captioner.data.validation import Fault
from captioner.storage.digests import compute_file_digests
from captioner.text.vocabulary import split_words

_FEW_TRAINING_IMAGES = 500

# Maps each split's raw captions to the report's `vocabulary` entry and its notes.
VocabularySurvey = Callable[[Mapping[str, list[str]]], tuple[dict[str, Any] | None, list[str]]]


def summarize_corpus(corpus: Corpus, faults: list[Fault], survey_vocabulary: VocabularySurvey) -> dict[str, Any]:
    """Return the JSON-serializable report on `corpus`. `survey_vocabulary` computes its `vocabulary` entry.

    The totals and the splits count every example. The other statistics omit the examples that `faults` name.
    """
    usable = remove_faulty_examples(corpus, faults)
    splits = {name: corpus.split(name) for name in dict.fromkeys(example.split for example in corpus.examples)}
    captions = {name: [text for example in usable.split(name) for text in example.captions] for name in splits}
    lengths = np.array([len(split_words(text)) for texts in captions.values() for text in texts])
    digests = compute_file_digests([example.path for example in usable.examples])
    duplicate_groups = _group_duplicate_examples(usable.examples, digests)

    vocabulary, notes = survey_vocabulary(captions)
    if empty_count := int((lengths == 0).sum()):
        notes.append(f"Captions with no words, only punctuation or emoji: {empty_count}.")
    notes += [f"There is no {name} split." for name in ("train", "val", "test") if name not in splits]
    if 0 < (train_count := len(usable.split("train"))) < _FEW_TRAINING_IMAGES:
        notes.append(f"{train_count} training images are few: captions will seldom fit a new photo.")
    return {
        "data": corpus.name,
        "images": len(corpus.examples),
        "captions": sum(len(example.captions) for example in corpus.examples),
        "distinct_images": len(duplicate_groups),
        "distinct_files": len(set(digests)),
        "split_source": corpus.split_source,
        "splits": {
            name: {"images": len(examples), "captions": sum(len(example.captions) for example in examples)}
            for name, examples in splits.items()
        },
        "lengths": _compute_quantiles(lengths) if len(lengths) else None,
        "vocabulary": vocabulary,
        "bad_files": [{"path": str(fault.path), "reason": fault.reason} for fault in faults],
        "identical_across_splits": [
            [{"path": str(example.path), "split": example.split} for example in group]
            for group in duplicate_groups
            if len({example.split for example in group}) > 1
        ],
        "notes": notes,
    }


def _group_duplicate_examples(examples: Sequence[Example], digests: Sequence[str]) -> list[list[Example]]:
    """Return `examples` grouped by perceptual hash. Blank images have none, and are grouped by `digests`."""
    hashes = compute_file_hashes([example.path for example in examples])
    groups = defaultdict(list)
    for example, digest, image_hash, root in zip(examples, digests, hashes, group_duplicates(hashes), strict=True):
        groups[root if image_hash else digest].append(example)
    return list(groups.values())


def _compute_quantiles(lengths: np.ndarray) -> dict[str, int]:
    quantiles = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    return {name: int(np.quantile(lengths, quantile, method="higher")) for name, quantile in quantiles.items()}
