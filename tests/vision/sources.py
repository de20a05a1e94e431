"""Images and extractors that the vision tests share."""

import numpy as np
import torch
from PIL import Image, ImageCms

from captioner.config.composition import compose
from captioner.runtime.distributed import DistributedContext
from captioner.storage.digests import compute_file_digests
from captioner.structures import Regions
from captioner.vision.extraction import extract_to_store
from captioner.vision.extractor import Extractor, describe_extractor
from tests.hub import skip_if_hub_unavailable

CPU = torch.device("cpu")
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with the red and green primaries exchanged, so the exact conversion is known.
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")


def build_extractor(*overrides, training_images=()):
    """Return the CPU extractor for `overrides`. The default backbone needs no download."""
    if not any(override.startswith("backbone=") for override in overrides):
        overrides = ("backbone=untrained", *overrides)
    with skip_if_hub_unavailable():
        return Extractor(describe_extractor(compose("train", list(overrides))), CPU, training_images=training_images)


def extract_regions(extractor, images, boxes=None):
    """Return the regions of `images` as one batch, bypassing the store."""
    with skip_if_hub_unavailable():
        return Regions.concatenate(list(extractor.extract_batches(images, boxes)))


def fill_store(extractor, paths):
    """Extract `paths` into the store, and return the store and the regions read back from it."""
    digests = compute_file_digests(paths)
    store = extract_to_store(extractor, dict(zip(digests, paths, strict=True)), DistributedContext(CPU))
    return store, store.read_regions(digests)


def make_images(count=3):
    """Return `count` deterministic 180x120 images, each a 6x4 grid of random colors."""
    colors = np.random.default_rng(0).integers(256, size=(count, 4, 6, 3), dtype=np.uint8)
    return [Image.fromarray(cells).resize((180, 120), Image.Resampling.NEAREST) for cells in colors]


def save_images(directory, count=3):
    """Write `make_images(count)` to `directory` as 0.png, 1.png, ..., and return their paths."""
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index}.png" for index in range(count)]
    for image, path in zip(make_images(count), paths, strict=True):
        image.save(path)
    return paths
