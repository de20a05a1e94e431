"""The nearest images to each state of a Boltzmann machine's Gibbs chain, and their animation."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps

from captioner.boltzmann.base import BoltzmannMachine
from captioner.data.validation import split_user_sentence
from captioner.errors import UserError
from captioner.runtime.devices import inference_context
from captioner.storage.files import open_atomic
from captioner.structures import Regions
from captioner.text.vocabulary import Vocabulary
from captioner.vision.fonts import load_font
from captioner.vision.images import ImageSource, load_thumbnail

_TILE_SIZE, _MARGIN, _HEADER_HEIGHT = 192, 4, 28  # pixels
_FRAME_HEIGHT, _COLUMN_WIDTH = _HEADER_HEIGHT + _TILE_SIZE + _MARGIN, _TILE_SIZE + _MARGIN
_FRAME_DURATION_MS = 500


def find_dream_neighbors(
    machine: BoltzmannMachine,
    vocabulary: Vocabulary,
    images: Iterable[Regions],
    words: str,
    steps: int = 30,
    count: int = 4,
    seed: int = 0,
    chains: int = 10,
) -> list[list[int]]:
    """Return the indices of the `count` nearest `images`, initially and after each of `steps` Gibbs steps.

    The text layer is clamped to `words`. The sampled features are averaged over `chains` independent chains, because
    a single chain has a high variance, and the mean of ten is stable. The global random state is left unchanged.
    """
    for name, value in (("steps", steps), ("count", count), ("chains", chains)):
        if value < 1:
            raise UserError(f"{name} must be 1 or more; got {value}.")
    if not 0 <= seed < 2**63:
        raise UserError(f"seed must be 0 or more, and under 2**63; got {seed}.")
    device = machine.training_stage.device
    word_counts = machine.encode_queries(torch.tensor([vocabulary.encode(split_user_sentence(words))], device=device))
    if not word_counts.any():
        examples = ", ".join(machine.bags.words[:5])
        raise UserError(f"This run knows no content word of {words!r}. Use words of its captions, such as {examples}.")
    embedding_batches = []
    for regions in images:
        with inference_context(device, torch.float32):
            embedding_batches.append(machine.embed_images(regions))
    if not embedding_batches:
        raise UserError("images is empty. Pass a directory or a list of one or more images.")
    image_embeddings = torch.cat(embedding_batches)
    gpu_indices = [device.index] if device.type == "cuda" else []
    with inference_context(device, torch.float32), torch.random.fork_rng(gpu_indices):
        (torch.cuda.default_generators[gpu_indices[0]] if gpu_indices else torch.default_generator).manual_seed(seed)
        samples = islice(machine.sample_features(word_counts.expand(chains, -1)), steps + 1)
        mean_features = torch.stack([features.mean(0) for features in samples])
        return (mean_features @ image_embeddings.T).topk(min(count, len(image_embeddings))).indices.tolist()


def write_animation(path: Path, images_by_step: Sequence[Sequence[ImageSource]], words: str) -> None:
    """Write a GIF to `path` with one frame per row of `images_by_step`, from left to right, titled with `words`."""
    distinct_images = {id(image): image for images in images_by_step for image in images}
    tiles = {
        key: ImageOps.pad(load_thumbnail(image, _TILE_SIZE), (_TILE_SIZE, _TILE_SIZE), color="white")
        for key, image in distinct_images.items()
    }

    def draw_frame(step: int, images: Sequence[ImageSource]) -> Image.Image:
        canvas = Image.new("RGB", (_MARGIN + len(images) * _COLUMN_WIDTH, _FRAME_HEIGHT), "white")
        title = f"step {step}: {' '.join(words.split())}"
        ImageDraw.Draw(canvas).text((_MARGIN, _MARGIN), title, "black", load_font(16))
        for column, image in enumerate(images):
            canvas.paste(tiles[id(image)], (_MARGIN + column * _COLUMN_WIDTH, _HEADER_HEIGHT))
        return canvas

    frames = (draw_frame(step, images) for step, images in enumerate(images_by_step))
    with open_atomic(path) as file:
        next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=_FRAME_DURATION_MS, loop=0)


def is_dream_animation(image: Image.Image) -> bool:
    """Return whether `image` has the frame size and the timing that `write_animation` produces."""
    has_frame_size = image.height == _FRAME_HEIGHT and image.width % _COLUMN_WIDTH == _MARGIN
    duration = image.info.get("duration", 0)  # Pillow merges identical frames and adds their durations.
    return has_frame_size and image.format == "GIF" and duration > 0 and duration % _FRAME_DURATION_MS == 0
