"""Time and memory at the size of COCO, and at a tenth of it."""

import statistics
import time
from collections import defaultdict

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import CAPTIONS_PER_IMAGE, Dataset, generate_dataset
from benchmarks.runs import get_model_overrides, read_history
from benchmarks.tables import print_header, print_row
from captioner.config.composition import compose
from captioner.training.batch_schedule import BatchSchedule
from captioner.training.objectives.self_critical import CiderReward

_IMAGE_COUNTS = (12_300, 123_000)
# A GPU runs a whole epoch. A CPU's is extrapolated from the last 20 of 30 steps.
_LENGTH_OVERRIDES = ["trainer.max_epochs=1"] if DEVICE.type == "cuda" else ["trainer.max_steps=30"]
_SKIPPED_STEPS = 0 if DEVICE.type == "cuda" else 9


def measure_scale(context: BenchmarkContext) -> None:
    datasets = (generate_dataset(context, count, 10_000, 64).select_cache() for count in _IMAGE_COUNTS)
    small, large = (_measure_dataset(context, dataset) for dataset in datasets)
    print_header("an LSTM on generated data", *(f"{count:,} images" for count in _IMAGE_COUNTS), "growth")
    for name in small:
        print_row(name, small[name], large[name], f"{large[name] / small[name]:.1f}x")


def _measure_dataset(context: BenchmarkContext, dataset: Dataset) -> dict[str, float]:
    overrides = [*get_model_overrides("LSTM").split(), "loader.batch_size=100", "decode=greedy"]
    split, samples = dataset.splits[0], defaultdict(list)
    schedule = BatchSchedule(len(split), compose("train", [*overrides, "trainer.max_epochs=1"]))
    overrides += [*_LENGTH_OVERRIDES, "trainer.log_every_n_steps=1", "trainer.limit_val_batches=1"]
    for _ in range(context.arguments.rounds):
        run_directory, launch_time = context.make_directory(), time.time()
        cost = context.run_command("train", *dataset.overrides, *overrides, f"run_dir={run_directory}")
        times = [entry["time"] for entry in read_history(run_directory) if "train/loss" in entry["values"]]
        step_seconds = (times[-1] - times[_SKIPPED_STEPS]) / (len(times) - 1 - _SKIPPED_STEPS)
        start = time.perf_counter()
        reward = CiderReward(split, end_token=True)
        preparation_seconds = time.perf_counter() - start
        tokens = split.get_captions(range(100, 200)).tokens.unflatten(0, (100, CAPTIONS_PER_IMAGE))
        for name, value in {
            "seconds from launch to the first step": times[0] - launch_time,
            "peak private memory, GiB": cost.peak_private_gib,
            "seconds of an epoch's loading": time_call(lambda: all(map(split.read_batch, schedule.iterate_batches(0)))),
            "seconds of an epoch, in steps of 100 images": step_seconds * schedule.total_steps,
            "seconds to prepare the reward": preparation_seconds,
            "milliseconds to reward 500 captions": 1000 * time_call(reward, tokens, range(100)),
            "seconds of `evaluate`, on 4% of the images": context.run_command("evaluate", run_directory).seconds,
        }.items():
            samples[name].append(value)
    return {name: statistics.median(values) for name, values in samples.items()}
