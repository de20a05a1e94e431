"""Photo-like images and lossy copies of them."""

import numpy as np
from PIL import Image


def generate_photo(seed, size=(240, 180)):
    """Return noise whose amplitude falls with frequency, as in natural images."""
    generator = np.random.default_rng(seed)
    layers = (
        Image.fromarray(generator.integers(0, 256, (side, side, 3), dtype=np.uint8)) for side in (3, 6, 12, 24, 48)
    )
    pixels = np.mean([np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) for layer in layers], axis=0)
    return Image.fromarray(pixels.astype(np.uint8))


def save_photo(path, seed, scale=1, quality=95):
    path.parent.mkdir(parents=True, exist_ok=True)
    photo = generate_photo(seed)
    photo.resize((round(photo.width * scale), round(photo.height * scale))).save(path, quality=quality)
    return path


def write_photos_with_copies(root, photo_count, copy_count):
    """Write `pNN.jpg` and, for the first `copy_count`, a smaller `pNN_small.jpg`, each with a caption file."""
    for index in range(photo_count):
        paths = [save_photo(root / f"p{index:02d}.jpg", index)]
        if index < copy_count:
            paths.append(save_photo(root / f"p{index:02d}_small.jpg", index, scale=0.5, quality=60))
        for path in paths:
            path.with_suffix(".txt").write_text(f"a photo of pattern {index % 3}\n")
    return root
