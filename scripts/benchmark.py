"""Time captioner beside its peers, and print Markdown tables. docs/performance.md gives the method.

    python scripts/benchmark.py --captioning CHECKOUT --scan CHECKOUT --flickr8k PATH [JOB...]

Each figure is the median of `--rounds` rounds, in which the two sides alternate. A GPU is used if there is one. Data
that is not supplied is generated, and a job that lacks a required option is skipped with a message.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.context import DEVICE, BenchmarkContext
from benchmarks.jobs import alignment, captioning, commands, extraction, scale, scoring, vlm

# Each job's function, and the options that it requires.
JOBS = {
    "training": (captioning.measure_training, ["captioning"]),
    "beam": (captioning.measure_beam_search, ["captioning"]),
    "self_critical": (captioning.measure_self_critical, ["captioning"]),
    "quality": (captioning.measure_time_to_quality, ["captioning", "flickr8k"]),
    "alignment": (alignment.measure_alignment, ["scan"]),
    "extraction": (extraction.measure_extraction, []),
    "score": (scoring.measure_scoring, []),
    "commands": (commands.measure_commands, ["flickr8k"]),
    "vlm_training": (vlm.measure_fine_tuning, ["trl_python"]),
    "vlm_captioning": (vlm.measure_captioning, []),
    "scale": (scale.measure_scale, []),
}
PATH_OPTIONS = {
    "captioning": "a checkout of ImageCaptioning.pytorch, with its cider submodule",
    "scan": "a checkout of SCAN",
    "flickr8k": "Flickr8k, whose features are written to your feature store",
    "photos": "a directory of full-size photos",
    "coco-captions": "captions_val2017.json",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", choices=JOBS, metavar="JOB", help=f"any of {', '.join(JOBS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    for option, description in PATH_OPTIONS.items():
        parser.add_argument(f"--{option}", type=lambda text: Path(text).resolve(), metavar="PATH", help=description)
    parser.add_argument("--trl-python", metavar="PATH", help="a Python interpreter that has TRL and peft")
    parser.add_argument("--vlm", metavar="NAME", help="a model with a chat template; default: a random SmolVLM-256M")
    parser.add_argument("--vlm-images", type=int, metavar="COUNT", help="default: 250 to train on, and 200 to caption")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.captioning:
        sys.path += [str(arguments.captioning), str(arguments.captioning / "cider")]
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {hardware}")
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        ProcessPoolExecutor(1, get_context("spawn")) as worker,
        contextlib.redirect_stdout(io.StringIO()),  # the peer prints at every step
    ):
        context = BenchmarkContext(arguments, Path(scratch_directory), worker)
        for name in arguments.jobs or JOBS:
            job, required_options = JOBS[name]
            if missing := [option for option in required_options if getattr(arguments, option) is None]:
                print(f"\nSkipped {name}, which needs --{missing[0].replace('_', '-')}.", file=sys.stderr)
            else:
                job(context)


if __name__ == "__main__":
    main()
