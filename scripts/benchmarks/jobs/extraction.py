"""Feature extraction beside the bare backbone."""

import itertools
import os
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.context import DEVICE, BenchmarkContext, time_call
from benchmarks.datasets import generate_photos
from benchmarks.tables import print_header, print_row
from captioner.config.composition import compose
from captioner.runtime.devices import inference_context
from captioner.runtime.distributed import DistributedContext
from captioner.storage.digests import compute_file_digests
from captioner.vision.extraction import extract_to_store
from captioner.vision.extractor import Extractor, describe_extractor
from captioner.vision.image_files import find_images
from captioner.vision.images import load_image
from captioner.vision.transforms import normalize_pixels


def measure_extraction(context: BenchmarkContext) -> None:
    print_header("extraction with `regions=grid`, images a second", "captioner", "bare backbone", "share")
    os.environ["CAPTIONER_CACHE"], arguments = str(context.make_directory()), context.arguments
    photos = {
        "224x224": find_images([arguments.flickr8k or generate_photos(context, (224, 224))])[:100],
        "full size": find_images([arguments.photos or generate_photos(context, (640, 480))])[:100],
    }
    for backbone, (size, paths) in itertools.product(("resnet18", "resnet50_clip"), photos.items()):
        overrides = ("regions=grid", f"backbone={backbone}", f"backbone.pretrained={bool(arguments.flickr8k)}")
        timers = (partial(context.run_in_worker, timer, overrides, paths) for timer in (time_extraction, time_backbone))
        rate, backbone_rate = (len(paths) / seconds for seconds in context.compute_medians(*timers, round_factor=3))
        print_row(f"{backbone}, {size}", rate, backbone_rate, f"{rate / backbone_rate:.0%}")


def time_extraction(overrides: tuple[str, ...], paths: list[Path]) -> float:
    """Return the seconds from hashing the files to the last shard on disk, in an empty store."""
    extractor, _ = _get_warm_extractor(overrides, *paths)

    def fill_store() -> None:
        extract_to_store(extractor, dict(zip(compute_file_digests(paths), paths, strict=True)), DistributedContext())

    with tempfile.TemporaryDirectory() as os.environ["CAPTIONER_CACHE"]:
        return time_call(fill_store)


def time_backbone(overrides: tuple[str, ...], paths: list[Path]) -> float:
    """Return the seconds of the same network's forward passes, on images that are decoded and normalized already."""
    extractor, batch_size = _get_warm_extractor(overrides, *paths)
    backbone = extractor.backbone
    pixels = torch.stack([backbone.prepare(load_image(path)) for path in paths]).to(DEVICE)
    batches = [normalize_pixels(batch, backbone.mean, backbone.std) for batch in pixels.split(batch_size)]
    with inference_context(DEVICE, extractor.dtype):
        return time_call(lambda: [backbone.encode(batch)[0] for batch in batches])


@cache
def _get_warm_extractor(overrides: tuple[str, ...], *paths: Path) -> tuple[Extractor, int]:
    """Return an extractor that has run once, and its batch size."""
    extractor = Extractor(describe_extractor(compose("train", overrides)), DEVICE)
    return extractor, max(len(regions.mask) for regions in extractor.extract_batches(paths))
