"""Locates a run's evaluations, and returns the scores that are up to date."""

import logging
from pathlib import Path
from typing import Any

from captioner.checkpoints.checkpoint import BEST, Checkpoint, resolve_checkpoint_path
from captioner.checkpoints.export.files import CONFIG, WEIGHTS
from captioner.checkpoints.pretrained_models import is_pretrained_model
from captioner.evaluation.result_files.recognition import is_result_file
from captioner.evaluation.result_files.staleness import find_stale_reason
from captioner.metrics.sweep import METRICS
from captioner.storage.digests import compute_digest, compute_file_digests
from captioner.storage.json_files import read_json, replace_non_finite

log = logging.getLogger(__name__)


class RunResults:
    """The evaluations of `run`, whose loaded checkpoint is `checkpoint`.

    `trust_code` allows a custom data reader to be imported, to check scores against the current data.

    Attributes:
        checkpoint_path: The checkpoint file, or an export's config.json.
        is_export: Whether `run` is an export, or a pretrained model.
        is_pretrained: Whether `run` is a pretrained model that captioner did not write.
        root_directory: The parent of the `evaluation` directory.
    """

    def __init__(self, run: Path, checkpoint: Checkpoint, trust_code: bool = False) -> None:
        self.checkpoint, self.trust_code = checkpoint, trust_code
        self.checkpoint_path = resolve_checkpoint_path(run).absolute()
        self.is_export = self.checkpoint_path.name == CONFIG
        self.is_pretrained = is_pretrained_model(self.checkpoint_path)
        self.root_directory = self.checkpoint_path.parent
        if self.is_export:  # Results contain paths and references, which must not be uploaded with an export.
            weights_digest = _hash_weights(self.root_directory, checkpoint)[:8]
            self.root_directory = Path("runs", "exports", f"{run.absolute().name}-{weights_digest}").absolute()
        self._stale_reasons: dict[tuple[str, int, int], str | None] = {}

    def get_directory(self, split: str, variant: str = "") -> Path:
        """Return the default evaluation directory for `split`. `variant` identifies non-default settings."""
        name_parts = [split, "" if self.checkpoint_path.name in (BEST, CONFIG) else self.checkpoint_path.stem, variant]
        return self.root_directory / "evaluation" / "-".join(filter(None, name_parts))

    def read_local_metrics(self, split: str) -> dict[str, Any] | None:
        """Return the metrics of a plain `captioner evaluate`, unless the weights, images or references have changed."""
        path = self.get_directory(split) / METRICS
        if not is_result_file(path):
            return None
        status = path.stat()
        key = (split, status.st_ino, status.st_mtime_ns)  # The check reads the data set, so it runs once per file.
        if key not in self._stale_reasons:
            self._stale_reasons[key] = find_stale_reason(path.parent, self.trust_code, self.checkpoint)
            if self._stale_reasons[key]:
                log.info("Ignoring the scores in %s: %s.", path.parent, self._stale_reasons[key])
        metrics: dict[str, Any] = replace_non_finite(read_json(path))
        return None if self._stale_reasons[key] or metrics["step"] != self.checkpoint.global_step else metrics

    def get_metrics(self, split: str) -> dict[str, Any] | None:
        """Return `read_local_metrics(split)`, or else an export's stored metrics. Non-finite scores are None."""
        if metrics := self.read_local_metrics(split):
            return metrics
        if self.is_export and not self.is_pretrained:
            metrics = replace_non_finite(read_json(self.checkpoint_path)["scores"].get(split))
        return metrics


def _hash_weights(directory: Path, checkpoint: Checkpoint) -> str:
    """Return a digest of the weights of `checkpoint`, which is the export or the pretrained model in `directory`."""
    vlm = checkpoint.settings.vlm
    if vlm is not None and vlm.kind == "none":
        return compute_digest(vlm.revision)
    return compute_file_digests([directory / WEIGHTS])[0]
