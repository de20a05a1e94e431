"""Kill training at random times, resume it, and check that it ends bit-identical to an uninterrupted run.

    python scripts/kill_and_resume.py [--trials 8] [--seed 0]

Each trial starts from an empty feature store. It kills real `captioner train` processes during extraction, training,
validation and saving, once each, in one run. Trials alternate between one and two processes, and between the signals.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import torch

IMAGE_COUNT, BATCH_SIZE = 300, 10
STEPS_PER_EPOCH = IMAGE_COUNT // BATCH_SIZE
OVERRIDES = [
    *("experiment=tiny", "trainer.accelerator=cpu", "trainer.max_epochs=4", "checkpoint.every_n_steps=4"),
    *(f"data.train={IMAGE_COUNT}", "data.val=300", f"loader.batch_size={BATCH_SIZE}"),
]


class TrainingJob:
    """One `captioner train` command, with its run directory and its cache under `directory`."""

    def __init__(self, directory: Path, process_count: int) -> None:
        self.cache_directory, self.run_directory = directory / "cache", directory / "run"
        self.command = [sys.executable, "-m", "captioner", "train", *OVERRIDES]
        self.command += [f"run_dir={self.run_directory}", f"trainer.devices={process_count}"]

    def start_process(self) -> subprocess.Popen[str]:
        environment = {**os.environ, "CAPTIONER_CACHE": str(self.cache_directory)}
        return subprocess.Popen(
            self.command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    def run_to_completion(self) -> None:
        process = self.start_process()
        stderr = process.communicate()[1]
        assert process.returncode == 0, stderr

    def read_last_row(self) -> tuple[int, bool]:
        """Return the step of the log's last row, and whether that row is a training step's."""
        path = self.run_directory / "metrics.csv"
        rows = path.read_text().split("\n")[1:-1] if path.exists() else []
        cells = rows[-1].split(",") if rows else ["0", "", ""]
        return int(cells[0]), bool(cells[2])

    def make_trigger(self, phase: str, random: Random) -> Callable[[], bool]:
        """Return a condition, observable from outside, that becomes true at a random point of `phase`."""
        current_step = self.read_last_row()[0]
        if phase == "extraction":
            shard_count, delay, pattern = random.randint(1, 3), random.uniform(0, 0.1), "features/*/locks/*"
            return lambda: len(list(self.cache_directory.glob(pattern))) >= shard_count and not time.sleep(delay)
        if phase == "validation":  # an epoch's last step is logged, and its scores are not yet
            epoch_end, delay = (current_step // STEPS_PER_EPOCH + 1) * STEPS_PER_EPOCH, random.uniform(0, 0.03)
            return lambda: self.read_last_row() == (epoch_end, True) and not time.sleep(delay)
        step = current_step + random.randint(1, STEPS_PER_EPOCH // 2)
        if phase == "saving":
            return lambda: self.read_last_row()[0] >= step and self._wait_for_save()
        return lambda: self.read_last_row()[0] >= step

    def _wait_for_save(self) -> bool:
        deadline = time.monotonic() + 1  # a save takes milliseconds, so poll without sleeping
        while time.monotonic() < deadline:
            if any(".ckpt." in path.name for path in self.run_directory.iterdir()):
                return True
        return False

    def kill_when(self, is_triggered: Callable[[], bool], signal_number: signal.Signals, kill_group: bool) -> None:
        process = self.start_process()
        while not is_triggered():
            assert process.poll() is None, f"The job ended before its trigger: {process.communicate()[1]}"
            time.sleep(0.002)
        (os.killpg if kill_group else os.kill)(process.pid, signal_number)
        stderr = process.communicate(timeout=120)[1]  # returns once no process holds the pipe
        assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number), (
            stderr
        )
        assert "Traceback" not in stderr, stderr
        for path in self.run_directory.glob("*.ckpt"):
            torch.load(path, weights_only=True)

    def assert_equals(self, reference: "TrainingJob") -> None:
        directories = self.run_directory, reference.run_directory
        for name in ("last.ckpt", "best.ckpt"):
            actual, expected = (torch.load(path / name, weights_only=True)["state_dict"] for path in directories)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        for name in ("metrics.csv", "samples.csv"):
            actual, expected = ((path / name).read_text() for path in directories)
            assert actual == expected, f"{name} differs from the uninterrupted run's."
        assert not list(self.run_directory.glob(".*.partial")), "A partially written file remains."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=8, help="each has four kills")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    references: dict[int, TrainingJob] = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        for trial in range(arguments.seed, arguments.seed + arguments.trials):
            random, process_count = Random(trial), 1 + trial % 2
            if process_count not in references:
                references[process_count] = TrainingJob(Path(scratch_directory, f"reference-{trial}"), process_count)
                references[process_count].run_to_completion()
            job = TrainingJob(Path(scratch_directory, f"trial-{trial}"), process_count)
            phases = ["extraction", *random.sample(["training", "validation", "saving"], 3)]
            for phase in phases:
                signal_number = (signal.SIGKILL, signal.SIGTERM)[(trial // 2 + sorted(phases).index(phase)) % 2]
                job.kill_when(job.make_trigger(phase, random), signal_number, kill_group=random.random() < 0.5)
                step = job.read_last_row()[0]
                print(f"trial {trial}, {process_count} process(es): {signal_number.name} in {phase}, step {step}")
            job.run_to_completion()
            job.assert_equals(references[process_count])
            print(f"trial {trial}: bit-identical", flush=True)


if __name__ == "__main__":
    main()
