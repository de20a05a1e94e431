"""Writes `last.ckpt`, `best.ckpt` and the files of Lightning's `ModelCheckpoint`."""

import io
import logging
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from captioner.checkpoints.checkpoint import BEST, LAST, Checkpoint
from captioner.errors import UserError
from captioner.runtime.signals import Interrupted
from captioner.training.callbacks.base import RunCallback
from captioner.training.callbacks.signals import TimeLimitError
from captioner.training.run.directory import RunDirectory
from captioner.training.state import TrainingState

log = logging.getLogger(__name__)


class CheckpointCallback(RunCallback):
    """Saves the run, and restores the states of the Trainer's callbacks and gradient scaler. Only rank 0 writes.

    Lightning's `ModelCheckpoint` cannot do this: it saves between the hooks of one step, does not save on a signal,
    and writes through the temporary directory, which is not atomic across file systems.
    """

    def __init__(self, state: TrainingState, run_directory: RunDirectory) -> None:
        super().__init__(state)
        self.run_directory = run_directory
        self.last_save_time = time.monotonic()
        self.has_unsaved_validation = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self.state.trainer_state
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][callback.state_key])
        if saved["precision"]:
            trainer.precision_plugin.load_state_dict(saved["precision"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # If the job dies before `last.ckpt` follows, the next job repeats the validation and writes this file again.
        if self.state.progress.best_step == self.state.progress.step:
            self._write_checkpoint(BEST, self.state.build_inference_checkpoint())
        self.has_unsaved_validation = True

    def on_step_boundary(self, trainer: Trainer) -> None:
        steps, minutes = self.state.config.checkpoint.every_n_steps, self.state.config.checkpoint.every_n_minutes
        is_overdue = minutes is not None and time.monotonic() - self.last_save_time >= 60 * minutes
        is_scheduled = steps and self.state.progress.step % steps == 0
        if (
            self.has_unsaved_validation
            or self.state.is_finished
            or is_scheduled
            or self.state.distributed.all_reduce_max(is_overdue)[0]
        ):
            self._save_with_trainer_state(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, (Interrupted, TimeLimitError)):
            self._save_with_trainer_state(trainer)
            path = self.run_directory.path / LAST
            log.info("Saved step %d in %s. The same command continues it.", self.state.progress.step, path)

    def save_last(self) -> None:
        """Write `last.ckpt`. Every rank must call this."""
        self._write_checkpoint(LAST, self.state.build_resume_checkpoint(self.run_directory.fingerprint))
        self.last_save_time, self.has_unsaved_validation = time.monotonic(), False

    def _save_with_trainer_state(self, trainer: Trainer) -> None:
        with self.state.distributed.synchronize_errors():
            callback_states = _collect_callback_states(trainer.callbacks)  # type: ignore[attr-defined]
        self.state.trainer_state = {"callbacks": callback_states, "precision": trainer.precision_plugin.state_dict()}
        self.save_last()

    def _write_checkpoint(self, name: str, checkpoint: Checkpoint) -> None:
        _require_finite_weights(self.state, checkpoint)
        with self.state.distributed.synchronize_errors():
            if self.state.distributed.is_global_zero:
                checkpoint.save(self.run_directory.path / name)


class InferenceCheckpointIO(TorchCheckpointIO):
    """Makes `trainer.save_checkpoint`, and so `ModelCheckpoint`, write files in the format of `best.ckpt`."""

    def __init__(self, state: TrainingState, run_directory: Path) -> None:
        super().__init__()
        self.state, self.reserved_paths = state, {(run_directory / name).resolve() for name in (BEST, LAST)}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if Path(path).resolve() in self.reserved_paths:
            raise UserError(f"A callback would overwrite the run's own {path}. Set another dirpath or filename.")
        inference_checkpoint = self.state.build_inference_checkpoint()
        _require_finite_weights(self.state, inference_checkpoint)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        inference_checkpoint.save(Path(path))


def _require_finite_weights(state: TrainingState, checkpoint: Checkpoint) -> None:
    tensors = [*checkpoint.state_dict.values(), *state.objective_modules.parameters()]
    state.require_finite(bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all()))


def _collect_callback_states(callbacks: list[Callback]) -> dict[str, Any]:
    """Return the non-empty states by `state_key`, and reject one that would make the checkpoint unloadable."""
    states = {callback.state_key: state for callback in callbacks if (state := callback.state_dict())}
    for key, state in states.items():
        buffer = io.BytesIO()
        try:
            torch.save(state, buffer)
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise UserError(
                f"The state_dict of the callback {key} must hold only tensors, numbers, strings, lists and dicts."
            ) from error
    return states
