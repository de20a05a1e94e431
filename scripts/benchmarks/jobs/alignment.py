"""Image-sentence scores beside SCAN."""

import argparse
import importlib.util
from functools import partial

import torch

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import CAPTIONS_PER_IMAGE, prepare_main_dataset
from benchmarks.runs import WIDTH
from benchmarks.tables import print_header, print_row
from captioner.alignment.aligner import Aligner, EncodedImages, EncodedSentences
from captioner.alignment.mrf import ChainMRF
from captioner.inference.matching import IMAGE_CHUNK_SIZE
from captioner.packing import Packing
from captioner.runtime.devices import inference_context

_IMAGE_COUNT, _REGION_COUNT = 1000, 20


def measure_alignment(context: BenchmarkContext) -> None:
    spec = importlib.util.spec_from_file_location("scan", context.arguments.scan / "model.py")
    scan = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scan)
    options = argparse.Namespace(raw_feature_norm="clipped_l2norm", lambda_softmax=9, agg_func="Mean")
    lengths = (prepare_main_dataset(context).splits[0].get_captions(range(_IMAGE_COUNT)).mask.sum(1) - 1).tolist()
    images = torch.randn(_IMAGE_COUNT, _REGION_COUNT, WIDTH, device=DEVICE)
    words = torch.randn(len(lengths), max(lengths), WIDTH, device=DEVICE)

    @torch.no_grad()
    def score_with_scan() -> None:
        for block in images.split(128):  # as its evaluation.py splits them
            scan.xattn_score_t2i(block, words, lengths, options).cpu()

    timers = (partial(context.run_in_worker, time_alignment, lengths, beta) for beta in (0.0, 0.3))
    plain, smoothed, peer = context.compute_medians(*timers, partial(time_call, score_with_scan))
    print_header("1,000 x 5,000 alignment scores in fp32, seconds", "captioner", "SCAN", "ratio")
    print_row("MRF off", plain, peer, f"{peer / plain:.1f}x")
    print_row(f"MRF on: {smoothed / plain:.2f} times as long", smoothed, peer, f"{peer / smoothed:.1f}x")


def time_alignment(lengths: list[int], beta: float) -> float:
    """Return the seconds to score all pairs, in the blocks that an evaluation uses."""
    aligner = Aligner(None, None, ChainMRF(beta, 0), None, 1, False, 0, 0, 0)
    region_mask = torch.ones(IMAGE_CHUNK_SIZE, _REGION_COUNT, dtype=torch.bool, device=DEVICE)
    vectors = torch.randn(_IMAGE_COUNT, _REGION_COUNT, WIDTH, device=DEVICE)
    image_blocks = [EncodedImages(block, region_mask) for block in vectors.split(IMAGE_CHUNK_SIZE)]
    word_mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(DEVICE)
    sentence_blocks = [
        EncodedSentences(torch.randn(int(mask.sum()), WIDTH, device=DEVICE), Packing(mask))
        for mask in word_mask.split(IMAGE_CHUNK_SIZE * CAPTIONS_PER_IMAGE)
    ]
    with inference_context(DEVICE, torch.float32):
        return time_call(lambda: [aligner(images, block).cpu() for block in sentence_blocks for images in image_blocks])
