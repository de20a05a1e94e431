"""The Lightning module."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from captioner.training.data_module import TrainingBatch
from captioner.training.objectives import Step
from captioner.training.optim.combined import CombinedOptimizer
from captioner.training.state import TrainingState

_SAMPLE_COUNT = 5  # validation captions that are logged


class CaptioningModule(LightningModule):
    """Trains `model` on the weighted sum of the configured objectives. Callbacks find the run in `state`."""

    def __init__(self, state: TrainingState) -> None:
        super().__init__()
        self.state, self.progress = state, state.progress
        self.batch_schedule, self.distributed = state.batch_schedule, state.distributed
        self.model, self.objectives = state.model, state.objective_modules
        self.optimizer = CombinedOptimizer(state.optimizers)
        # Lightning sums gradient norms in an optimizer's parameter order. This view, which is never stepped, makes the
        # rounding independent of how the parameters are grouped.
        self._clipping_view = Optimizer(self.parameters(), {})

    @property
    def is_logging_step(self) -> bool:
        """Whether the optimizer step in progress logs. Only such a step may synchronize with the host."""
        step = self.progress.step + 1
        return step % self.state.config.trainer.log_every_n_steps == 0 or self.batch_schedule.is_validation_step(step)

    def configure_model(self) -> None:
        """Do nothing. Lightning's FSDP2 strategy requires this hook, but `state` has sharded the model already."""

    def configure_optimizers(self) -> OptimizerLRScheduler:
        scheduler = LambdaLR(self.optimizer, self.state.lr_schedule, last_epoch=self.progress.step - 1)
        return {"optimizer": self.optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(self._clipping_view, gradient_clip_val, gradient_clip_algorithm)

    def on_train_batch_start(self, batch: TrainingBatch, batch_idx: int) -> None:
        """Seed dropout and sampling from the batch's index in the run, so that resuming needs no generator state."""
        batches_per_step = self.batch_schedule.batches_per_step
        global_batch_index = self.progress.step * batches_per_step + batch_idx % batches_per_step
        seed = self.batch_schedule.derive_batch_seed(global_batch_index, self.distributed.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def training_step(self, batch: TrainingBatch, batch_idx: int) -> Tensor:
        regions = batch.regions
        if self.state.fine_tuner is not None and batch.pixels is not None:
            regions = self.state.fine_tuner.compute_regions(self.model, batch.pixels, regions)
        completed_fraction = self.progress.step / self.batch_schedule.total_steps
        epoch = self.batch_schedule.get_epoch(self.progress.step)
        use_cuda_graphs = self.state.config.trainer.cuda_graphs
        step = Step(
            regions, batch.captions, batch.images, completed_fraction, epoch, self.distributed, {}, use_cuda_graphs
        )
        loss = self.compute_loss(step)
        if self.is_logging_step and (batch_idx + 1) % self.batch_schedule.batches_per_step == 0:
            learning_rate = next(group["lr"] for group in self.optimizer.param_groups if group["params"])
            self._log_values("train", {"loss": loss, **step.logged, "lr": learning_rate})
        return loss

    def compute_loss(self, step: Step) -> Tensor:
        """Return the weighted sum of the objectives, and add each unweighted term to `step.logged`."""
        terms = []
        for name, (weight, objective) in self.state.objectives.items():
            loss = objective(self.model, step)
            step.logged[f"{name}_loss"] = loss.detach()
            terms.append(weight * loss)
        return torch.stack(terms).sum()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.progress.step += 1

    def validation_step(self, batch: int, batch_idx: int) -> dict[str, Any]:
        """Score the whole validation split. Return its `scores` by name, and a few captions as `samples`."""
        evaluator = self.state.build_evaluator()
        if evaluator is None:
            return {"scores": {}, "samples": []}
        ranking_dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32
        with torch.autocast(self.device.type, enabled=False):  # as in `captioner evaluate`
            captions = evaluator.generate_captions()
            scores = evaluator.compute_scores(captions, ranking_dtype)
        self._log_values("val", scores)
        samples = [
            {"image": example.id, "caption": captions[example.id], "reference": example.captions[0]}
            for example in evaluator.data.split.examples[: _SAMPLE_COUNT if captions else 0]
        ]
        return {"scores": scores, "samples": samples}

    def _log_values(self, prefix: str, values: Mapping[str, Tensor | float]) -> None:
        """Log `values`, which are equal on every rank. Lightning would round a float to fp32 and copy it to the GPU."""
        for name, value in values.items():
            tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            self.log(f"{prefix}/{name}", tensor, prog_bar=name == "loss", batch_size=1)
