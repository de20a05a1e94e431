"""Aggregates scores over runs that differ in their seed."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from captioner.errors import UserError, format_list
from captioner.storage.json_files import read_json, replace_non_finite

Result = Mapping[str, Any]  # the content of a metrics.json

METRICS = "metrics.json"
# The keys that must be equal for scores to be averaged, with their names in error messages.
PROTOCOL_KEYS = {
    "data": "data sets",
    "split": "splits",
    "split_source": "sources of the split",
    "images": "numbers of images",
    "rerank": "rerankings",
    "decode": "decode settings",
    "signature": "metric signatures",
}
_NON_SCORE_KEYS = {*PROTOCOL_KEYS, "step", "seed", "left_out_as_trained_on", "skipped"}


class Spread(NamedTuple):
    """The summary of one score over `n` runs. `sd` is the sample standard deviation, or None for a single run."""

    mean: float
    sd: float | None
    min: float
    max: float
    n: int


def read_results(paths: Sequence[Path], split: str) -> dict[Path, Result]:
    """Return the content of each metrics.json for `split` under `paths`. A file that is reached twice counts once.

    Raises UserError if the results differ in one of the `PROTOCOL_KEYS`.
    """
    files = {file.resolve(): file for path in paths for file in _find_metrics_files(path, split)}
    results = {file: _read_result(file) for file in files.values()}
    for key, description in PROTOCOL_KEYS.items():
        file_by_value = {json.dumps(result.get(key), sort_keys=True): file for file, result in results.items()}
        if len(file_by_value) > 1:
            details = format_list([f"{value} in {file}" for value, file in file_by_value.items()])
            raise UserError(
                f"These results have different {description}, so they cannot be averaged:\n{details}\n"
                "Evaluate every run with the same settings, or summarize each group separately."
            )
    return results


def compute_spreads(results: Sequence[Result]) -> dict[str, Spread]:
    """Return the summary of each score, over those of `results` that have it."""
    scores: dict[str, list[float]] = {}
    for result in results:
        for name, value in get_finite_scores(result).items():
            scores.setdefault(name, []).append(value)
    return {name: _compute_spread(values) for name, values in scores.items()}


def get_scores(result: Result) -> dict[str, float | None]:
    """Return the scores in `result`, the content of a metrics.json, with None for each non-finite one."""
    return {
        name: replace_non_finite(value)
        for name, value in result.items()
        if name not in _NON_SCORE_KEYS and (value is None or type(value) in (int, float))
    }


def get_finite_scores(result: Result) -> dict[str, float]:
    """Return the finite scores in `result`, the content of a metrics.json."""
    return {name: float(value) for name, value in get_scores(result).items() if value is not None}


def _compute_spread(values: Sequence[float]) -> Spread:
    standard_deviation = statistics.stdev(values) if len(values) > 1 else None
    return Spread(statistics.fmean(values), standard_deviation, min(values), max(values), len(values))


def _read_result(path: Path) -> Result:
    result = read_json(path)
    if not isinstance(result, dict) or "images" not in result or not get_scores(result):
        raise UserError(f"{path} holds no scores. Pass the {METRICS} that `captioner evaluate` writes.")
    if non_finite_names := [name for name, value in get_scores(result).items() if value is None]:
        raise UserError(f"{path} has no finite {', '.join(non_finite_names)}. Train that run again, or omit it.")
    return result


def _find_metrics_files(path: Path, split: str) -> list[Path]:
    """Return the metrics.json files of `path`: a file, an evaluation directory, a run, or a directory of runs."""
    if not path.is_dir():
        return [path]
    if not _is_run_directory(path) and (path / METRICS).is_file():
        return [path / METRICS]
    runs = [path] if _is_run_directory(path) else sorted(filter(_is_run_directory, path.iterdir()))
    if not runs:
        raise UserError(f"{path} holds no results. Pass a {METRICS}, its directory, a run, or a directory of runs.")
    files = {run: run / "evaluation" / split / METRICS for run in runs}
    if commands := [f"captioner evaluate {run} split={split}" for run, file in files.items() if not file.is_file()]:
        raise UserError(f"Not every run has been evaluated on the {split} split. Run:\n{format_list(commands)}")
    return list(files.values())


def _is_run_directory(path: Path) -> bool:
    """A run that failed before its first checkpoint also counts, because skipping it would bias the mean upward."""
    return (path / "config.yaml").is_file() or (path / "evaluation").is_dir() or any(path.glob("*.ckpt"))
