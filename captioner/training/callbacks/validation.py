"""Tracks the best validation score."""

import logging
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from tqdm import tqdm

from captioner.training.callbacks.base import RunCallback
from captioner.training.run.progress import get_monitored_metric

_SUMMARY_METRICS = ("Bleu_4", "CIDEr", "perplexity", "i2t_R@1", "t2i_R@1")

log = logging.getLogger(__name__)


class ValidationCallback(RunCallback):
    """Records each validation in `state.progress`, which selects `best.ckpt` and stops early, and prints a summary."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        state, scores, metric_name = self.state, outputs["scores"], get_monitored_metric(self.state.config)
        score = None if state.is_burning_in else scores.get(metric_name)
        is_best = state.progress.record_validation(score, metric_name, scores.get("perplexity"))
        names = [name for name in dict.fromkeys([*_SUMMARY_METRICS, metric_name]) if name in scores]
        if names:
            summary = "  ".join(f"{name} {scores[name]:.3f}" for name in names)
            suffix = "  (burn-in)" if state.is_burning_in else "  (best)" * is_best
            with tqdm.external_write_mode():
                log.info("Epoch %.4g, validation: %s%s", state.epoch, summary, suffix)
