"""Resolves the arguments of an evaluation into its config and its output directory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from captioner.checkpoints.checkpoint import Checkpoint, resolve_checkpoint_path
from captioner.config.composition import SAVED_GROUPS, compose
from captioner.config.overrides import get_override_key
from captioner.config.schema import EvaluateConfig
from captioner.data.corpus import Example
from captioner.decoding.lengths import inherit_length_limits
from captioner.errors import UserError
from captioner.evaluation.result_files.manifest import load_manifest
from captioner.evaluation.result_files.staleness import hash_checkpoint, matches_examples
from captioner.evaluation.results import RunResults
from captioner.metrics.coco_files import REFERENCES
from captioner.metrics.meteor import require_meteor
from captioner.storage.digests import compute_digest


@dataclass(frozen=True)
class EvaluationRequest:
    """The arguments of an evaluation. `checkpoint_digests` is in the order of `checkpoint_paths`."""

    checkpoint_paths: list[Path]
    checkpoint_digests: list[str]
    config: EvaluateConfig
    default_directory: Path
    is_export: bool
    trust_code: bool
    regions_file: Path | None

    def select_directory(self, examples: Sequence[Example]) -> Path:
        """Return the output directory for the split that consists of `examples`.

        An export does not record the path of its data, so the first data that it is evaluated on takes the default
        directory. Any other data gets a directory of its own.
        """
        if self.config.out is not None:
            return Path(self.config.out)
        directory = self.default_directory
        manifest = load_manifest(directory)
        if not self.is_export or not (manifest or (directory / REFERENCES).exists()):
            return directory
        if manifest and manifest.inputs and manifest.inputs.data == self.config.data.to_dict():
            return directory
        if matches_examples(directory, examples):
            return directory
        return directory.with_name(f"{directory.name}-{compute_digest(self.config.data.to_dict())[:8]}")


def build_request(
    runs: Sequence[Path], overrides: Sequence[str], trust_code: bool, regions_file: str | os.PathLike[str] | None
) -> EvaluationRequest:
    """Compose `overrides` over the config of `runs[0]`. Any further `runs` are ensemble members."""
    paths = [resolve_checkpoint_path(run).absolute() for run in runs]
    checkpoint = Checkpoint.load(paths[0])
    config = inherit_length_limits(compose("evaluate", overrides, checkpoint.settings), checkpoint.settings)
    results = RunResults(runs[0], checkpoint)
    if results.is_pretrained and "data" not in map(get_override_key, overrides):
        raise UserError(f"{runs[0]} has no data of its own. Choose some, as in data=flickr8k data.root=PATH.")
    if config.prompt is not None and checkpoint.settings.vlm is None:
        raise UserError(f"prompt needs a vision-language model, and {runs[0]} is not one; got {config.prompt!r:.60}.")
    if config.meteor:
        require_meteor()
    regions_path = None if regions_file is None else Path(regions_file).expanduser().absolute()
    changes: list[Any] = [
        options
        for group in SAVED_GROUPS
        if _is_overridden(options := config.get_option(group), checkpoint.settings.get_option(group))
    ]
    changes += map(str, filter(None, [*paths[1:], regions_path]))
    changes += filter(None, [config.rank_by, config.limit])
    changes += [] if config.prompt is None else [{"prompt": config.prompt}]
    directory = results.get_directory(config.split, compute_digest(changes)[:8] if changes else "")
    digests = [hash_checkpoint(path) for path in paths]
    return EvaluationRequest(paths, digests, config, directory, results.is_export, trust_code, regions_path)


def _is_overridden(options: dict[str, Any], saved_options: dict[str, Any]) -> bool:
    """Return whether `options` differs from `saved_options`, apart from the paths that an export leaves unset."""
    return options != {key: options.get(key) if value == "???" else value for key, value in saved_options.items()}
