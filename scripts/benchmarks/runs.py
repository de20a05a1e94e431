"""captioner's side: training runs and captioning, through the interfaces that users call."""

import shutil
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import Dataset, prepare_main_dataset
from captioner import Captioner, cli
from captioner.checkpoints.checkpoint import LAST, Checkpoint

WIDTH, BATCH_SIZE, WARMUP_STEPS = 512, 20, 20
COMMON_OVERRIDES = f"alignment=none model.width={WIDTH} model.word_width={WIDTH} loader.batch_size={BATCH_SIZE}"
if DEVICE.type == "cuda":
    COMMON_OVERRIDES += " trainer.cuda_graphs=true loader.pin_memory=true"
MODEL_OVERRIDES = {
    "LSTM": "generator=lstm",
    "Up-Down": f"generator=updown generator.attention={WIDTH}",
    "transformer": "generator=transformer generator.layers=3 generator.heads=8 generator.expansion=4 optimizer.lr=5e-4",
}


def get_model_overrides(model_name: str) -> str:
    """Return the overrides that give `model_name` the size of the peer's model."""
    return f"{COMMON_OVERRIDES} {MODEL_OVERRIDES[model_name]} generator.hidden={WIDTH} generator.tie=false"


def run_training(context: BenchmarkContext, dataset: Dataset, overrides: str) -> Path:
    """Train on `dataset` without validation, and return the run directory."""
    run_directory = context.make_directory()
    arguments = [*dataset.select_cache().overrides, "trainer.limit_val_batches=0", "trainer.enable_progress_bar=false"]
    context.run_in_worker(cli.main, ["train", *arguments, *overrides.split(), f"run_dir={run_directory}"])
    return run_directory


def read_history(run_directory: Path) -> list[dict[str, Any]]:
    return Checkpoint.load(run_directory / LAST).training["progress"]["history"]


def time_training_step(context: BenchmarkContext, dataset: Dataset, overrides: str, step_count: int) -> float:
    """Return the seconds per step after the warm-up, by the run's own log. Each call has another seed."""
    step_count *= 10 if DEVICE.type == "cuda" else 1  # a GPU's step takes a few milliseconds
    overrides += f" trainer.max_steps={WARMUP_STEPS + step_count} seed={next(context.seeds)}"
    run_directory = run_training(context, dataset, overrides)
    first, *_, last = read_history(run_directory)
    shutil.rmtree(run_directory)
    return (last["time"] - first["time"]) / (last["step"] - first["step"])


@cache
def train_one_epoch(context: BenchmarkContext, model_name: str) -> Path:
    """Return a run whose captions have a natural length."""
    overrides = f"{get_model_overrides(model_name)} trainer.max_epochs=1"
    return run_training(context, prepare_main_dataset(context), overrides)


@cache
def load_captioner(run_directory: Path) -> Captioner:
    return Captioner.load(run_directory)


def time_captioning(run_directory: Path, images: Any, options: dict[str, Any]) -> float:
    return time_call(load_captioner(run_directory).caption, images, **options)
