"""Measure the perceptual hash: false matches, recall, reconstruction and search time.

python scripts/measure_duplicates.py FLICKR8K_IMAGE_DIRECTORY [--scenes 10000]
"""

import argparse
import io
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from captioner.data.duplicates.perceptual_hash import DECODED_SIDE, HASH_BITS, compute_file_hashes, compute_image_hash
from captioner.data.duplicates.search import find_duplicates, group_duplicates
from captioner.data.scenes import Scenes
from captioner.vision.image_files import find_images
from captioner.vision.images import load_image, load_thumbnail

SAMPLE_SIZE = 500
# Scale, format and quality.
TRANSFORMS = (
    (1, "JPEG", 30),
    (1, "WEBP", 50),
    (2, "JPEG", 75),
    (0.75, "JPEG", 85),
    (0.5, "JPEG", 75),
    (0.3, "JPEG", 50),
)


def report_groups(paths: Sequence[Path], hashes: Sequence[str]) -> None:
    groups = defaultdict(list)
    for path, root in zip(paths, group_duplicates(hashes), strict=True):
        groups[root].append(path.name)
    print(f"  groups among {len(paths):,} images:", [names for names in groups.values() if len(names) > 1])


def report_recall(paths: Sequence[Path], hashes: Sequence[str]) -> None:
    originals = [load_image(path) for path in paths[:: max(1, len(paths) // SAMPLE_SIZE)][:SAMPLE_SIZE]]
    for scale, image_format, quality in TRANSFORMS:
        copy_hashes = []
        for image in originals:
            encoded = io.BytesIO()
            image.resize((round(image.width * scale), round(image.height * scale))).save(
                encoded, image_format, quality=quality
            )
            copy_hashes.append(compute_image_hash(load_thumbnail(Image.open(encoded), DECODED_SIDE)))
        print(
            f"  recall at scale {scale}, {image_format} {quality}: {np.mean(find_duplicates(copy_hashes, hashes)):.1%}"
        )


def report_reconstruction(paths: Sequence[Path], hashes: Sequence[str]) -> None:
    """Print the share of held-out 32x32 thumbnails' variance that ridge regression on the hash bits explains."""
    bits = np.stack([np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8))[:HASH_BITS] for text in hashes]) - 0.5
    pixels = np.stack([np.asarray(load_image(path).resize((32, 32)), np.float32).ravel() for path in paths])
    is_held_out = np.arange(len(paths)) % 8 == 0
    pixels -= pixels[~is_held_out].mean(axis=0)
    inputs, targets = bits[~is_held_out], pixels[~is_held_out]
    weights = np.linalg.solve(inputs.T @ inputs + 500 * np.eye(HASH_BITS), inputs.T @ targets)
    residuals = bits[is_held_out] @ weights - pixels[is_held_out]
    print(f"  variance explained: {1 - (residuals**2).sum() / (pixels[is_held_out] ** 2).sum():.1%}")


def report_search_time() -> None:
    generator = np.random.default_rng(0)
    for hash_count in (10_000, 100_000, 1_000_000):
        hashes = [generator.bytes(HASH_BITS // 8).hex() for _ in range(hash_count)]
        start = time.process_time()
        group_duplicates(hashes)
        print(f"grouping {hash_count:,} random hashes: {time.process_time() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scenes", type=int, default=10_000)
    arguments = parser.parse_args()
    photos = find_images([arguments.directory])
    scenes = [example.path for example in Scenes(arguments.scenes, 0, 0).read().examples]
    for name, paths in (("photos", photos), ("scenes", scenes)):
        start = time.process_time()
        hashes = compute_file_hashes(paths)
        print(f"{name}: hashed in {time.process_time() - start:.2f} s")
        report_groups(paths, hashes)
        report_recall(paths, hashes)
    report_reconstruction(photos, compute_file_hashes(photos))
    report_search_time()


if __name__ == "__main__":
    main()
