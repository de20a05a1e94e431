"""Training and decoding beside ImageCaptioning.pytorch."""

import itertools
import math
import time
from functools import partial

import torch
from torch import nn

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import CAPTIONS_PER_IMAGE, prepare_main_dataset
from benchmarks.peer import PEER_MAX_LENGTH, Peer, get_warm_peer
from benchmarks.runs import (
    BATCH_SIZE,
    MODEL_OVERRIDES,
    get_model_overrides,
    load_captioner,
    read_history,
    time_captioning,
    time_training_step,
    train_one_epoch,
)
from benchmarks.tables import print_header, print_rates, print_row
from captioner.inference.matching import IMAGE_CHUNK_SIZE
from captioner.metrics.scorer import CaptionScorer
from captioner.runtime.devices import get_fast_dtype

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}
_MIN_TARGET_CIDER = 0.680  # the best that a 10-epoch run of the peer has reached


def measure_training(context: BenchmarkContext) -> None:
    print_header("training, captions a second", "captioner", "peer", "ratio", "parameters")
    precisions = ["fp32", "bf16"] if get_fast_dtype(DEVICE) == torch.bfloat16 else ["fp32"]
    dataset = prepare_main_dataset(context)
    for model_name in MODEL_OVERRIDES:
        model, peer = load_captioner(train_one_epoch(context, model_name)).model, get_warm_peer(context, model_name)
        sizes, rates = f"{_format_size(model)} / {_format_size(peer.model)}", {}
        for precision in precisions:
            overrides = f"{get_model_overrides(model_name)} trainer.precision={_PRECISIONS[precision]}"
            durations = context.compute_medians(
                partial(time_training_step, context, dataset, overrides, 40),
                partial(peer.time_training_step, 10, precision),
            )
            rates[precision] = [BATCH_SIZE * CAPTIONS_PER_IMAGE / seconds for seconds in durations]
            print_rates(f"{model_name}, {precision}", *rates[precision], sizes)
        if "bf16" in rates:
            print_rates(f"{model_name}, each side's default", rates["bf16"][0], rates["fp32"][1], sizes)


def measure_beam_search(context: BenchmarkContext) -> None:
    print_header("beam search in fp32, images a second", "captioner", "peer", "ratio")
    image_count = 2 * IMAGE_CHUNK_SIZE
    images = [example.path for example in prepare_main_dataset(context).splits[1].split.examples[:image_count]]
    for model_name, beam_size in itertools.product(MODEL_OVERRIDES, (3, 5)):
        run_directory, peer = train_one_epoch(context, model_name), get_warm_peer(context, model_name)
        time_search = partial(context.run_in_worker, time_captioning, run_directory, images, {"beam_size": beam_size})
        time_search()  # which loads the model
        time_peer = partial(time_call, peer.generate_captions, peer.build_validation_batches(image_count), beam_size)
        durations = context.compute_medians(time_search, time_peer)
        print_rates(f"{model_name}, beam {beam_size}", *(image_count / seconds for seconds in durations))


def measure_self_critical(context: BenchmarkContext) -> None:
    print_header("self-critical training in fp32, steps a second", "captioner", "peer", "ratio")
    get_warm_peer(context, "LSTM").prepare_reward()
    for model_name in MODEL_OVERRIDES:
        overrides = (
            f"{get_model_overrides(model_name)} stage=self_critical init_from={train_one_epoch(context, model_name)} "
            f"trainer.precision=32-true objectives.self_critical.max_length={PEER_MAX_LENGTH} optimizer.lr=1e-4"
        )
        durations = context.compute_medians(
            partial(time_training_step, context, prepare_main_dataset(context), overrides, 20),
            partial(get_warm_peer(context, model_name).time_training_step, 4, "fp32", True),
        )
        print_rates(model_name, *(1 / seconds for seconds in durations))


def measure_time_to_quality(context: BenchmarkContext) -> None:
    """The peer takes so long that it runs once, at the learning rates of its configs/updown/updown.yml."""
    peer, peer_seconds = Peer(context, "Up-Down"), 0.0
    steps_per_epoch = len(peer.train) // BATCH_SIZE
    for epoch in range(10):
        peer.optimizer.param_groups[0]["lr"] = 5e-4 * 0.8 ** (epoch // 3)
        peer.model.ss_prob = 0.05 * (epoch // 5)
        peer_seconds += steps_per_epoch * peer.time_training_step(steps_per_epoch, "bf16")
    scorer = CaptionScorer(dict(enumerate(example.captions for example in peer.val.split.examples)))
    peer_captions = peer.generate_captions(peer.build_validation_batches(len(peer.val)), 1)
    peer_cider = scorer.score(dict(enumerate(peer_captions)))["CIDEr"]
    target, scores = max(peer_cider, _MIN_TARGET_CIDER), list[str]()

    def time_until_target() -> float:
        run_directory, start = context.make_directory(), time.time()
        overrides = [*prepare_main_dataset(context).overrides, f"seed={len(scores)}", f"run_dir={run_directory}"]
        context.run_command("train", "experiment=sprint", *overrides)
        entries = ((e["time"] - start, e["values"].get("val/CIDEr", 0)) for e in read_history(run_directory))
        seconds, score = next((entry for entry in entries if entry[1] >= target), (math.inf, math.nan))
        scores.append(f"{100 * score:.1f}")
        return seconds

    (seconds,) = context.compute_medians(time_until_target)
    print_header("greedy validation CIDEr", "seconds", "CIDEr")
    print_row(f"captioner, until {100 * target:.1f}", seconds, ", ".join(scores))
    print_row("peer, 10 epochs", peer_seconds, f"{100 * peer_cider:.1f}")


def _format_size(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.1f}M"
