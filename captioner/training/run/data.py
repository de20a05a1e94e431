"""The training and validation splits of a run, and the run directory that their fingerprint selects."""

import logging
from dataclasses import replace
from typing import NamedTuple

from captioner.checkpoints.checkpoint import LAST, Checkpoint
from captioner.config.command import Command
from captioner.config.schema import DataConfig, TrainConfig
from captioner.data.corpus import Corpus, list_prompts
from captioner.data.duplicates.regrouping import restore_previous_splits
from captioner.data.duplicates.seen_images import match_exactly
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.storage.digests import compute_digest, compute_file_digests
from captioner.training.run.directory import RunDirectory, find_matching_runs
from captioner.training.run.saved_run import RunRequest
from captioner.training.state import select_validation_split

log = logging.getLogger(__name__)


class RunData(NamedTuple):
    """The data of a run and its directory. `validation` is None if validation is disabled."""

    corpus: Corpus
    train: Split
    validation: Split | None
    run_directory: RunDirectory


def load_run_data(config: TrainConfig, command: Command) -> RunData:
    """Read the data of the run that `command` starts or resumes, and locate that run. `config` is what it composed.

    A resumed run's own settings are in `run_directory.config`.
    """
    request = RunRequest(config, command)
    corpora: dict[str, Corpus] = {}

    def read_corpus_cached(section: DataConfig) -> Corpus:
        key = repr(section.to_dict())
        if key not in corpora:
            corpora[key] = read_corpus(section, trust_code=True)
        return corpora[key]

    matches = find_matching_runs(request)
    for path, match in matches:
        fingerprint = (Checkpoint.load(path / LAST).training or {}).get("fingerprint", "")
        run_directory = RunDirectory(path, request, fingerprint, match)
        if run_data := _restore_run_data(read_corpus_cached(run_directory.config.data), run_directory):
            return run_data
    corpus = read_corpus_cached(config.data)
    train = Split.from_corpus(corpus, "train")
    run_directory = RunDirectory.from_new_request(request, compute_fingerprint(corpus, train, config))
    if matches and not config.run_dir:
        log.info("%s has these settings but other images or captions, so this is a new run.", matches[0][0])
    return RunData(corpus, train, select_validation_split(corpus, train.identifiers, config.trainer), run_directory)


def compute_fingerprint(corpus: Corpus, train: Split, config: TrainConfig) -> str:
    """Return the digest of the images, captions and prompts of `train` and of the validation split of `corpus`.

    Near-duplicates of training images are included, so that a run's identity does not depend on the perceptual hash.
    """
    examples = corpus.split("val")
    identifiers = {*train.digests, *(alias for example in train.examples for alias in example.aliases)}
    is_seen = match_exactly(examples, compute_file_digests([example.path for example in examples]), identifiers)
    unseen = tuple(example for example, seen in zip(examples, is_seen, strict=True) if not seen)
    validation = select_validation_split(replace(corpus, examples=unseen), frozenset(), config.trainer)
    prompts = list_prompts([*train.examples, *(validation.examples if validation else ())])
    return compute_digest([train.fingerprint, validation and validation.fingerprint, *prompts])


def _restore_run_data(corpus: Corpus, run_directory: RunDirectory) -> RunData | None:
    """Return the splits of `corpus` that have the fingerprint of `run_directory`, or None if it is other data.

    A run that began on the corpus's `previous_splits` continues on them, since its weights have seen those images.
    """
    config = run_directory.config
    for candidate in filter(None, (corpus, restore_previous_splits(corpus))):
        try:
            train = Split.from_corpus(candidate, "train")
            if compute_fingerprint(candidate, train, config) != run_directory.fingerprint:
                continue
        except UserError:
            continue  # A split is empty, so no run has trained on `candidate`.
        if candidate is not corpus:
            log.warning(
                "%s began on a split that ignored copies and split names in paths, and keeps that split. Its scores "
                "exclude the images that it trained on. Set another run_dir to train on the corrected split.",
                run_directory.path,
            )
        return RunData(
            candidate, train, select_validation_split(candidate, train.identifiers, config.trainer), run_directory
        )
    return None
