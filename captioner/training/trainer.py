"""Lightning's Trainer, set up for the processes that `launch_job` has already started and joined."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from captioner.config.trainer_schema import TrainerConfig
from captioner.errors import UserError
from captioner.nn.compilation import enable_compilation
from captioner.runtime.devices import get_fast_dtype
from captioner.runtime.distributed import DistributedContext
from captioner.runtime.launcher import get_backend
from captioner.training.callbacks.averaging import WeightAveragingCallback
from captioner.training.callbacks.checkpointing import CheckpointCallback, InferenceCheckpointIO
from captioner.training.callbacks.history import LoggingCallback
from captioner.training.callbacks.progress_bar import ProgressBarCallback
from captioner.training.callbacks.signals import SignalCallback, TimeLimitError
from captioner.training.callbacks.snapshots import SnapshotCallback
from captioner.training.callbacks.validation import ValidationCallback
from captioner.training.data_module import CaptioningDataModule
from captioner.training.loops import install_loops
from captioner.training.module import CaptioningModule
from captioner.training.run.directory import RunDirectory
from captioner.training.sharding import FSDP
from captioner.training.state import TrainingState

_FORWARDED_OPTIONS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"),
    *("detect_anomaly", "enable_model_summary", "profiler"),
)
# Each value of `trainer.strategy` for DDP, and its name in Lightning's registry. Its other DDP variants start their
# own processes. Finding unused parameters also stops DDP from rebuilding its buckets after the first step, which would
# change the order of a resumed run's sums.
_DDP_STRATEGIES = {
    "auto": "ddp_find_unused_parameters_true",
    "ddp": "ddp_find_unused_parameters_true",
    "ddp_find_unused_parameters_true": "ddp_find_unused_parameters_true",
    "ddp_find_unused_parameters_false": "ddp_find_unused_parameters_false",
}


def build_strategy(name: str, distributed: DistributedContext, callbacks: Sequence[Callback] = ()) -> Strategy:
    """Return the Lightning strategy for `trainer.strategy=name` on the processes of `distributed`.

    Raises `UserError` if it is unknown, or if it does not support one of the configured `callbacks`.
    """
    if name == FSDP:
        if any(isinstance(callback, Checkpoint) for callback in callbacks):  # it would gather the shards on one rank
            raise UserError("trainer.strategy=fsdp does not support callbacks=model_checkpoint. Remove one of them.")
        return ModelParallelStrategy(data_parallel_size=distributed.world_size, tensor_parallel_size=1)
    if name in ("auto", "single_device") and distributed.world_size == 1:
        return SingleDeviceStrategy(distributed.device)
    if name not in _DDP_STRATEGIES:
        choices = ", ".join([*_DDP_STRATEGIES, FSDP])
        raise UserError(f"trainer.strategy must be one of {choices}, or single_device with one process; got {name!r}.")
    return StrategyRegistry.get(_DDP_STRATEGIES[name])


def run_trainer(
    state: TrainingState, run_directory: RunDirectory, strategy: Strategy, configured_callbacks: Sequence[Callback]
) -> None:
    """Train `state` until it is finished or `trainer.max_time` has elapsed, and keep `run_directory` up to date."""
    module, data_module = CaptioningModule(state), CaptioningDataModule(state)
    logging_callback = LoggingCallback(state, run_directory)
    checkpoint_callback = CheckpointCallback(state, run_directory)
    with _apply_global_settings(state, strategy), closing(logging_callback):
        try:
            # Weights are final before they are validated, and a step is logged before it is saved.
            callbacks = [
                *([WeightAveragingCallback(state)] if state.average else []),
                *([SnapshotCallback(state)] if state.snapshot_schedule else []),
                ValidationCallback(state),
                logging_callback,
                *_select_progress_bar(state, configured_callbacks),
                SignalCallback(state),
                checkpoint_callback,
            ]
            trainer = _build_trainer(state, run_directory, strategy, callbacks, logging_callback.logger)
        except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
            raise UserError(f"Wrong trainer options: {error}") from error
        if state.progress.step == 0:  # before any other file, because `last.ckpt` marks the directory as a run's
            checkpoint_callback.save_last()
        with state.distributed.synchronize_errors():
            if state.distributed.is_global_zero:
                run_directory.write_metadata(state.config)
                logging_callback.open_destinations(trainer)
        try:
            with enable_compilation(state.config.trainer.compile), suppress(TimeLimitError):
                trainer.fit(module, datamodule=data_module)
        except (MisconfigurationException, RuntimeError) as error:
            # `EarlyStopping` reports an unknown `monitor` as a plain RuntimeError.
            if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping conditioned on"):
                raise
            raise UserError(f"Wrong trainer or callback options: {error}") from error


def _select_progress_bar(state: TrainingState, callbacks: Sequence[Callback]) -> list[Callback]:
    """Return `callbacks` without a bar if bars are disabled, and otherwise with the default one if they have none."""
    if not state.config.trainer.enable_progress_bar:
        return [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
    if state.distributed.is_global_zero and not any(isinstance(callback, ProgressBar) for callback in callbacks):
        return [*callbacks, ProgressBarCallback(state)]
    return list(callbacks)


def _build_trainer(
    state: TrainingState, run_directory: RunDirectory, strategy: Strategy, callbacks: list[Callback], logger: Logger
) -> Trainer:
    config, schedule, device = state.config.trainer, state.batch_schedule, state.distributed.device
    forwarded: dict[str, Any] = {key: getattr(config, key) for key in _FORWARDED_OPTIONS}
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        strategy=strategy,
        plugins=[
            _JoinedEnvironment(state.distributed),
            _build_precision(config, device),
            InferenceCheckpointIO(state, run_directory.path),
        ],
        deterministic=device.type == "cpu" if config.deterministic is None else config.deterministic,
        callbacks=callbacks,
        logger=logger,
        default_root_dir=run_directory.path,
        max_epochs=math.ceil(schedule.total_steps / schedule.steps_per_epoch),
        val_check_interval=schedule.validation_interval * schedule.batches_per_step,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
        **forwarded,
    )
    install_loops(trainer, state)
    return trainer


def _build_precision(config: TrainerConfig, device: torch.device) -> Precision:
    """Return the plugin itself: given the name `16-mixed` on a CPU, the Trainer would substitute bf16."""
    name = str(config.precision)
    if name.startswith("bf16") or (name == "auto" and get_fast_dtype(device) == torch.bfloat16):
        return MixedPrecision("bf16-mixed", device.type)
    return MixedPrecision("16-mixed", device.type) if name.startswith("16") else Precision()


@contextmanager
def _apply_global_settings(state: TrainingState, strategy: Strategy) -> Iterator[None]:
    """Apply the process-wide settings of training, and restore those that would affect a calling program."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.INFO if state.config.trainer.profiler else logging.WARNING)
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")  # advice for DataLoader users
        # The gradient scaler skips a step that overflows, and the schedule still has to advance.
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if not isinstance(strategy, SingleDeviceStrategy) and not dist.is_initialized():  # DDP with one process
            dist.init_process_group(get_backend(state.distributed.device), store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield


class _JoinedEnvironment(LightningEnvironment):
    """Presents each process as a node with one device, so that Lightning starts none and detects no cluster."""

    def __init__(self, distributed: DistributedContext) -> None:
        super().__init__()
        self.distributed = distributed

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self.distributed.world_size

    def global_rank(self) -> int:
        return self.distributed.rank

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.distributed.rank

    def teardown(self) -> None:
        """Keep the launcher's environment variables for the next job of a sweep."""
