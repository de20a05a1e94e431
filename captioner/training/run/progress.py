"""The progress of a run. With the weights and the optimizer state, it is all that resuming needs."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from captioner.config.schema import EarlyStoppingConfig, TrainConfig
from captioner.errors import UserError
from captioner.metrics.ranking import compute_ranking_scores
from captioner.metrics.scorer import CaptionScorer
from captioner.model.assembly import get_enabled_components
from captioner.training.batch_schedule import BatchSchedule

_TIE_TOLERANCE = 1e-6  # BLEU's smoothing leaves scores of this size where no n-gram matches


@dataclass
class Progress:
    """The position of a run, its best validation and its log. `last.ckpt` stores the fields under these names."""

    step: int = 0  # completed optimizer steps
    validated_step: int = 0
    best_step: int = 0
    best_score: float | None = None
    best_perplexity: float | None = None  # at `best_step`
    stale: int = 0  # validations since the last improvement
    stop_requested: bool = False  # a callback has set `trainer.should_stop`
    history: list[dict[str, Any]] = field(default_factory=list)

    def record_validation(self, score: float | None, metric_name: str, perplexity: float | None = None) -> bool:
        """Record the validation `score` of `metric_name` at the current step, and return whether it is the new best.

        Without a score, the latest validation is the best. A tie also goes to the later checkpoint, because a metric
        that cannot discriminate (CIDEr is 0 on a single image) would otherwise retain the least trained one. An equal
        `perplexity` shows that the model has not changed, and a lower one counts as an improvement for early stopping.
        """
        if score is None or self.best_score is None or math.isnan(self.best_score):
            is_best = has_improved = True
        elif math.isclose(score, self.best_score, abs_tol=_TIE_TOLERANCE):
            is_best = perplexity is None or perplexity != self.best_perplexity
            has_improved = perplexity is not None and perplexity < (self.best_perplexity or math.inf)
        else:
            sign = -1 if metric_name == "perplexity" or metric_name.endswith("median_rank") else 1
            is_best = has_improved = sign * score > sign * self.best_score
        self.validated_step, self.stale = self.step, 0 if has_improved else self.stale + 1
        if is_best:
            self.best_step, self.best_score, self.best_perplexity = self.step, score, perplexity
        return is_best

    def is_validation_due(self, batch_schedule: BatchSchedule) -> bool:
        """Return whether the current step needs a validation that has not completed."""
        is_scheduled = self.stop_requested or batch_schedule.is_validation_step(self.step)
        return is_scheduled and self.validated_step < self.step

    def is_finished(self, batch_schedule: BatchSchedule, early_stopping: EarlyStoppingConfig) -> bool:
        """Return whether the run has stopped early or reached its last step, and has been validated there."""
        if early_stopping.patience is not None and self.stale >= early_stopping.patience:
            return True
        has_ended = self.stop_requested or self.step >= batch_schedule.total_steps
        return has_ended and not self.is_validation_due(batch_schedule)


def get_monitored_metric(config: TrainConfig) -> str:
    """Return the name of the validation metric that selects `best.ckpt`.

    Raises `UserError` if the model of `config` has no metric named `checkpoint.monitor`.
    """
    components, metric_names = get_enabled_components(config), []
    if "generator" in components:
        metric_names += [*CaptionScorer({0: ["a"]}).score({0: "a"}), "perplexity"]
    if components & {"aligner", "boltzmann_machine"}:
        metric_names += compute_ranking_scores(np.ones(1), np.ones(1))
    metric_names.append("latest")  # no metric has this name, so each validation counts as the best
    metric_name = config.checkpoint.monitor or ("CIDEr" if "generator" in components else "recall_sum")
    if metric_name not in metric_names:
        raise UserError(
            f"This model has no metric '{metric_name}'. Set checkpoint.monitor to one of: {', '.join(metric_names)}."
        )
    return metric_name
