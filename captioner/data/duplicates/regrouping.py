"""Keeps the copies of a photo in one generated split, and restores the split that an older run trained on."""

import os
from collections.abc import Mapping
from dataclasses import replace

from captioner.data.corpus import Corpus, ImageId, Splits
from captioner.data.duplicates.perceptual_hash import compute_file_hashes
from captioner.data.duplicates.search import group_duplicates
from captioner.data.readers.records import build_sorted_corpus
from captioner.errors import UserError


def keep_copies_together(corpus: Corpus) -> Corpus:
    """Return `corpus` with each group of near-duplicates in one split, wherever its splits are generated.

    A group takes the split of its shortest id, which is usually the original's. Splits that the data assigns are kept.
    """
    current = {example.id: example.split for example in corpus.examples}
    if corpus.generator is None or len(current) < len(corpus.examples):  # Repeated ids are rejected later.
        return corpus
    examples = [example for example in corpus.examples if example.id in corpus.generator.ids]
    examples.sort(key=lambda example: (len(str(example.id)), str(example.id)))
    existing = [example for example in examples if os.path.isfile(example.path)]  # noqa: PTH113 (never raises)
    roots = group_duplicates(compute_file_hashes([example.path for example in existing]))
    original_ids = {example.id: example.id for example in examples}
    original_ids |= {example.id: existing[root].id for example, root in zip(existing, roots, strict=True)}
    if all(current[image_id] == current[original_id] for image_id, original_id in original_ids.items()):
        return corpus
    distinct_ids = set(original_ids.values())
    copy_count = len(examples) - len(distinct_ids)
    try:
        splits = corpus.generator.generate(distinct_ids)
    except UserError as error:
        raise UserError(f"{copy_count} of {len(examples)} images are copies of the others. {error}") from error
    regrouped = current | {image_id: splits.by_id[original_id] for image_id, original_id in original_ids.items()}
    source = f"{splits.source}; copies share the split of their original ({copy_count} in all)"
    previous_splits = corpus.previous_splits or Splits(current, corpus.split_source)
    return replace(_assign_splits(corpus, regrouped, source), previous_splits=previous_splits)


def restore_previous_splits(corpus: Corpus) -> Corpus | None:
    """Return `corpus` divided by its `previous_splits`, or None if it has none."""
    if corpus.previous_splits is None:
        return None
    return _assign_splits(corpus, corpus.previous_splits.by_id, corpus.previous_splits.source)


def _assign_splits(corpus: Corpus, splits: Mapping[ImageId, str], source: str) -> Corpus:
    examples = [replace(example, split=splits[example.id]) for example in corpus.examples]
    return replace(build_sorted_corpus(corpus.name, source, examples), skipped=corpus.skipped)
