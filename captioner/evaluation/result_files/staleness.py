"""Decides whether an evaluation's scores still describe its model and its data."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path

from captioner.checkpoints.checkpoint import BEST, Checkpoint
from captioner.checkpoints.export.files import CONFIG, VOCABULARY, WEIGHTS
from captioner.checkpoints.pretrained_models import find_repository, is_pretrained_model
from captioner.data.corpus import SPLITS, Example, list_prompts
from captioner.data.image_split import Split
from captioner.data.reading import read_with_faults, remove_faulty_examples
from captioner.errors import UserError, format_list
from captioner.evaluation.result_files.manifest import load_manifest
from captioner.evaluation.result_files.recognition import is_result_file, read_json_or_none
from captioner.metrics.coco_files import REFERENCES
from captioner.metrics.sweep import METRICS
from captioner.registry import ComponentSpec
from captioner.storage.digests import compute_digest, compute_file_digests
from captioner.vlm.source import resolve_source

_WEIGHTS_CHANGED, _DATA_CHANGED = "the weights have changed", "the images or references have changed"

log = logging.getLogger(__name__)


def hash_checkpoint(path: Path) -> str:
    """Return the digest of the checkpoint file `path`, or of the export or pretrained model whose config.json it is."""
    if is_pretrained_model(path):
        directory = path.absolute().parent
        return (find_repository(directory) or resolve_source(str(directory))._asdict())["revision"]
    paths = [path, path.with_name(WEIGHTS), path.with_name(VOCABULARY)] if path.name == CONFIG else [path]
    return compute_digest(compute_file_digests(paths))


def hash_examples(examples: Sequence[Example]) -> str:
    """Return the digest of the ids, image bytes, captions and prompts of `examples`. Their paths do not affect it."""
    image_digests = compute_file_digests([example.path for example in examples])
    return compute_digest(
        [image_digests, [(example.id, example.captions) for example in examples], *list_prompts(examples)]
    )


def get_recorded_path(checkpoint_path: Path, directory: Path) -> str:
    """Return `checkpoint_path` for the manifest of `directory`. Inside a run it is relative, so the run can move."""
    return (
        f"../../{checkpoint_path.name}" if checkpoint_path.parent == directory.parent.parent else str(checkpoint_path)
    )


def matches_examples(directory: Path, examples: Sequence[Example]) -> bool:
    """Return whether the evaluation in `directory` is of the split that consists of `examples`.

    Without a manifest, the ids and captions in references.json are compared.
    """
    manifest = load_manifest(directory)
    if manifest and manifest.inputs:
        return manifest.inputs.split_digest == hash_examples(examples)
    if not (is_result_file(directory / REFERENCES) and is_result_file(directory / METRICS)):
        return False
    recorded = defaultdict(list)
    for annotation in read_json_or_none(directory / REFERENCES)["annotations"]:
        recorded[annotation["image_id"]].append(annotation["caption"])
    excluded_count = read_json_or_none(directory / METRICS)["left_out_as_trained_on"]
    unchanged_count = sum(recorded.get(example.id) == list(example.captions) for example in examples)
    return unchanged_count == len(recorded) == len(examples) - excluded_count


def find_stale_reason(directory: Path, trust_code: bool = False, checkpoint: Checkpoint | None = None) -> str | None:
    """Return why the scores in `directory` are out of date, or None if they are not known to be.

    A directory that the user named with `out=` is a snapshot and is never out of date. A data set or checkpoint
    that has been moved cannot be compared. `checkpoint` is the evaluated one, if the caller has loaded it.
    """
    directory = directory.resolve()
    manifest = load_manifest(directory)
    if manifest and (inputs := manifest.inputs):
        if not inputs.is_default_directory:
            return None
        for name, expected_digest in inputs.checkpoints:
            path = Path(os.path.normpath(directory / name))
            if path.is_file() and hash_checkpoint(path) != expected_digest:
                return _WEIGHTS_CHANGED
        return _check_data(directory, inputs.data, inputs.split, trust_code)
    if checkpoint is None:
        path = directory.parent.parent / BEST
        if directory.name not in SPLITS or directory.parent.name != "evaluation" or not path.is_file():
            return None
        checkpoint = Checkpoint.load(path)
    if not is_result_file(directory / METRICS):
        return f"its {METRICS} is missing or invalid"
    metrics = read_json_or_none(directory / METRICS)
    if metrics["step"] != checkpoint.global_step:
        return _WEIGHTS_CHANGED
    return _check_data(directory, checkpoint.settings.data, metrics["split"], trust_code, checkpoint.trained_on)


def require_up_to_date(directory: Path, trust_code: bool = False) -> None:
    """Raise UserError if the scores in `directory` are out of date."""
    if reason := find_stale_reason(directory, trust_code):
        raise UserError(f"The evaluation in {directory} is out of date: {reason}. Repeat `captioner evaluate`.")


def require_same_data(directories: Sequence[Path]) -> None:
    """Raise UserError if the manifests of `directories` record different images or references."""
    directory_by_digest = {
        manifest.inputs.split_digest: directory
        for directory in directories
        if (manifest := load_manifest(directory)) and manifest.inputs
    }
    if len(directory_by_digest) > 1:
        details = format_list([*directory_by_digest.values()])
        raise UserError(
            f"These evaluations are of different images or references:\n{details}\n"
            "Evaluate every run on the same data, or summarize each group separately."
        )


def _check_data(
    directory: Path, data_config: ComponentSpec, split: str, trust_code: bool, trained_on: Set[str] = frozenset()
) -> str | None:
    """Return why `directory` does not describe the current `split`, or None.

    `trained_on` is given for a directory without a manifest, whose scores may include copies of training images.
    """
    try:
        corpus = remove_faulty_examples(*read_with_faults(data_config, trust_code=trust_code))
    except UserError as error:
        log.warning("Cannot check %s against its data: %s", directory, str(error).partition("\n")[0])
        return None
    if not matches_examples(directory, corpus.split(split)):
        return _DATA_CHANGED
    if trained_on and split in ("val", "test"):
        image_count = read_json_or_none(directory / METRICS).get("images")
        if len(Split.from_corpus(corpus, split, trained_on)) != image_count:
            return "it includes copies of training images"
    return None
