"""The entry point of an evaluation. Importing this module does not import torch."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any


def evaluate_run(
    run: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    trust_code: bool = False,
    ensemble: Sequence[str | os.PathLike[str]] = (),
    regions_file: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Evaluate `run`, write the result files, and return the content of metrics.json.

    The parameters are those of `captioner evaluate`. For `split=server` the result has no scores, and on ranks other
    than 0 it is empty. Invalid input raises UserError.
    """
    from captioner.evaluation.job import run_evaluation
    from captioner.evaluation.request import build_request
    from captioner.runtime.launcher import launch_job

    request = build_request([Path(path) for path in (run, *ensemble)], overrides, trust_code, regions_file)
    return launch_job(partial(run_evaluation, request), request.config.trainer)
