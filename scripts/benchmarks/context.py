"""What all jobs share: the options, a scratch directory, a worker process and the timers."""

import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from captioner.runtime.devices import get_default_device
from captioner.storage.cache import get_cache_directory

DEVICE = get_default_device()


class ProcessCost(NamedTuple):
    seconds: float
    peak_private_gib: float


class BenchmarkContext:
    """The state of one invocation of the benchmark."""

    def __init__(self, arguments: Namespace, scratch_directory: Path, worker: Executor) -> None:
        self.arguments, self.scratch_directory, self._worker = arguments, scratch_directory, worker
        self.user_cache_directory, self.seeds = get_cache_directory(), itertools.count()

    def make_directory(self) -> Path:
        """Return a new empty directory, which is deleted when the benchmark ends."""
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def compute_medians(self, *measurements: Callable[[], float], round_factor: int = 1) -> list[float]:
        """Return each measurement's median over alternating rounds, of which `round_factor` multiplies the count."""
        rounds = [[measure() for measure in measurements] for _ in range(round_factor * self.arguments.rounds)]
        return [statistics.median(values) for values in zip(*rounds, strict=True)]

    def run_in_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` in captioner's own process, so that neither side inherits the other's settings or heap."""
        return self._worker.submit(_call_with_cache, os.environ["CAPTIONER_CACHE"], function, *arguments).result()

    def run_python(self, *arguments: object) -> ProcessCost:
        """Run Python with `arguments`, and return the cost of the whole process."""
        start, peak_kib = time.perf_counter(), 0
        with tempfile.TemporaryFile("w+") as log:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.scratch_directory)
            while process.poll() is None:
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peak_kib = max([peak_kib, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
                time.sleep(0.01)
            if process.returncode:
                log.seek(0)
                sys.exit(log.read())
        return ProcessCost(time.perf_counter() - start, peak_kib / 2**20)

    def run_command(self, *arguments: object) -> ProcessCost:
        """Run `captioner` with `arguments`, and return the cost of the whole process."""
        return self.run_python("-m", "captioner", *arguments)


def time_call(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    """Return the seconds that a call of `function` takes, until the device has finished its work."""
    start = time.perf_counter()
    function(*arguments, **options)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _call_with_cache(cache_directory: str, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["CAPTIONER_CACHE"] = cache_directory
    logging.disable(logging.WARNING)
    return function(*arguments)
