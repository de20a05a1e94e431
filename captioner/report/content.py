"""The data of a report: each run's scores, training curves and settings."""

import csv
import io
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioner.inference.captioner import Captioner
from captioner.metrics.sweep import get_finite_scores
from captioner.registry import flatten_config
from captioner.report.gallery import build_gallery
from captioner.storage.files import read_text

_MAX_CURVE_POINTS = 200  # longer curves are downsampled by averaging
_SUMMARY = "{data}, {split} split: {images} images; {split_source}. Ranges are 95% bootstrap intervals over images."


class ReportedRun(NamedTuple):
    """A run or an export to show in a report."""

    name: str
    captioner: Captioner
    directory: Path
    metrics: dict[str, Any] | None  # the content of metrics.json
    evaluation_directory: Path | None  # holds predictions.json; None if there are no local predictions


def build_content(runs: Sequence[ReportedRun]) -> dict[str, Any]:
    """Return the JSON-serializable data that `script.js` renders for `runs`."""
    images, uncertainty_scales = build_gallery([(run.captioner, run.evaluation_directory) for run in runs])
    names = _strip_common_directory([run.name for run in runs])
    run_records = [
        {
            "name": name,
            "scores": get_finite_scores(run.metrics or {}),
            "intervals": (run.metrics or {}).get("intervals", {}),
            "measured_on": _SUMMARY.format(**run.metrics) if run.metrics else f"{name} has no scores.",
            **_read_curves(run.directory / "metrics.csv", run.captioner.checkpoint.global_step),
            "uncertainty_scale": scale,
        }
        for run, name, scale in zip(runs, names, uncertainty_scales, strict=True)
    ]
    return {"runs": run_records, "images": images, "differences": _list_config_differences(runs)}


def _strip_common_directory(names: Sequence[str]) -> list[str]:
    """Return `names` relative to their common parent, so that a shared report does not reveal local paths."""
    paths = [Path(name).absolute() for name in names]
    common = os.path.commonpath([path.parent.parent if path.suffix == ".ckpt" else path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _read_curves(metrics_path: Path, step: int) -> dict[str, Any]:
    """Return the `curves` in the CSV file `metrics_path` as (epoch, value) points, and the `epoch` of `step`."""
    curves, epoch = defaultdict(list), None
    for row in csv.DictReader(io.StringIO(read_text(metrics_path) if metrics_path.exists() else "")):
        epoch = float(row["epoch"]) if row["step"] == str(step) else epoch
        for name, value in row.items():
            if "/" in name and value and math.isfinite(float(value)):
                curves[name].append((float(row["epoch"]), float(value)))
    return {"curves": {name: _downsample_curve(points) for name, points in curves.items()}, "epoch": epoch}


def _downsample_curve(points: Sequence[tuple[float, float]]) -> list[list[float]]:
    return [window.mean(0).tolist() for window in np.array_split(np.array(points), min(_MAX_CURVE_POINTS, len(points)))]


def _list_config_differences(runs: Sequence[ReportedRun]) -> list[list[str]]:
    """Return a row for each config key whose value differs between `runs`: the key, then each run's value."""
    configs = [dict(flatten_config(run.captioner.checkpoint.config)) for run in runs]
    keys = {key for config in configs for key in config} - {"run_dir", "name"}
    return [
        [key, *(_format_value(config.get(key, "")) for config in configs)]
        for key in sorted(keys)
        if any(config.get(key) != configs[0].get(key) for config in configs)
    ]


def _format_value(value: object) -> str:
    """Return `value` as text, with an absolute path reduced to its last component."""
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else str(value)
