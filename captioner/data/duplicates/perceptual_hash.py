"""Perceptual hashes, which stay nearly the same when an image is resized or re-encoded.

A hash holds the signs of 256 random projections (SimHash; Charikar, 2002) of the fine detail of a 32x32 thumbnail.
pHash and dHash keep the low frequencies instead, so they encode a blurred thumbnail and confuse flat pictures.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from captioner.storage.digests import map_files_cached
from captioner.vision.images import BadImageError, load_thumbnail

# Checkpoints store hashes under this name. Any change to what is computed needs a new one.
HASH_NAME = "simhash1"
HASH_BITS = 256
COLOR_BYTES = 6
DECODED_SIDE = 128

_SIDE = 32
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], dtype=np.float32)
# Per channel: the standard deviations in pixels of two Gaussian blurs, and the weight of their difference.
# The chroma band is coarser because JPEG subsamples chroma.
_BANDS = ((0.5, 1.0, 1.0), (1.0, 1.5, 2.0), (1.0, 1.5, 2.0))
_BLANK_PEAK_DETAIL = 1.0  # in 8-bit levels
_FLAT_DETAIL = 0.25  # An image is flat if 40% of its pixels have less luma detail than this.


def compute_file_hashes(paths: Sequence[Path]) -> list[str]:
    """Return the hash of each file in `paths`, cached until the file changes.

    The hash is empty for a file that is undecodable or blank.
    """
    with tqdm(desc="Hashing new images", unit=" images", leave=False, delay=2, disable=None) as progress:

        def compute_file_hash(path: Path) -> str:
            progress.update()
            try:
                return compute_image_hash(load_thumbnail(path, DECODED_SIDE))
            except BadImageError:
                return ""  # Verification or extraction reports the file.

        return map_files_cached(HASH_NAME, compute_file_hash, paths)


def compute_image_hash(image: Image.Image) -> str:
    """Return the hash of the RGB `image` in hexadecimal, or an empty string if the image is blank.

    Drawings with equal outlines have equal signs. So if the image is flat, the mean colors of its upper and
    lower halves are appended to the `HASH_BITS` signs.
    """
    pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS), dtype=np.float32)
    channels = (pixels @ _RGB_TO_YCBCR.T).transpose(2, 0, 1)
    detail = np.stack(
        [
            weight * (_blur_channel(channel, fine_sigma) - _blur_channel(channel, coarse_sigma))
            for channel, (fine_sigma, coarse_sigma, weight) in zip(channels, _BANDS, strict=True)
        ]
    )
    if np.abs(detail).max() < _BLANK_PEAK_DETAIL:
        return ""
    signs = np.packbits(_build_projection() @ detail.ravel() > 0).tobytes()
    if np.quantile(np.abs(detail[0]), 0.4) > _FLAT_DETAIL:
        return signs.hex()
    return (signs + pixels.reshape(2, -1, 3).mean(axis=1).round().astype(np.uint8).tobytes()).hex()


def generate_fixed_bytes(seed: str, byte_count: int) -> NDArray[np.uint8]:
    """Return `byte_count` pseudorandom bytes that, unlike NumPy's streams, are the same in every library version."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(byte_count), dtype=np.uint8)


def _blur_channel(channel: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    kernel = _build_gaussian_kernel(sigma)
    return kernel @ channel @ kernel.T


@cache
def _build_gaussian_kernel(sigma: float) -> NDArray[np.float32]:
    offsets = np.arange(_SIDE)[:, None] - np.arange(_SIDE)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= 4 * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@cache
def _build_projection() -> NDArray[np.float32]:
    """Return a [HASH_BITS, 3 * 32 * 32] matrix of -1 and 1."""
    bits = np.unpackbits(generate_fixed_bytes(HASH_NAME, HASH_BITS * 3 * _SIDE * _SIDE // 8))
    return bits.reshape(HASH_BITS, -1).astype(np.float32) * 2 - 1
