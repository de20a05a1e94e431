"""The built-in data set: generated images of colored objects, with ground-truth captions and boxes."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from captioner.data.corpus import SPLITS, Corpus, Example
from captioner.data.synthetic.captions import SceneCaption, generate_captions
from captioner.data.synthetic.drawing import draw_scene
from captioner.data.synthetic.layout import (
    GRID_SIZE,
    Background,
    SceneObject,
    SeededRandom,
    sample_background,
    sample_objects,
)
from captioner.errors import UserError
from captioner.registry import register
from captioner.storage.cache import get_cache_directory
from captioner.storage.files import open_atomic, remove_partial_files

# Part of the cache directory's name. Increment it with any change to the images, or cached ones get wrong captions.
VERSION = 1
_MAX_IMAGE_SIZE = 4096


@dataclass(frozen=True, slots=True)
class Scene:
    """The ground truth of one generated image."""

    background: Background
    objects: tuple[SceneObject, ...]
    captions: tuple[SceneCaption, ...]


def make_scene(split: str, index: int, *, size: int = 128, seed: int = 0) -> Scene:
    """Return the scene of `Scenes(size=size, seed=seed).read().split(split)[index]`, for any numbers of scenes."""
    rng = SeededRandom(f"{seed} {split} {index}")
    background = sample_background(rng, split_index=SPLITS.index(split))
    objects = sample_objects(rng, size)
    return Scene(background, objects, generate_captions(rng, objects, background.tone, size))


@register("data", "scenes")
class Scenes:
    """Generates `train`, `val` and `test` scenes of `size` pixels per side. Each `seed` gives another set."""

    def __init__(self, train: int = 800, val: int = 100, test: int = 100, size: int = 128, seed: int = 0) -> None:
        self.counts = dict(zip(SPLITS, (train, val, test), strict=True))
        self.size = size
        self.seed = seed
        for split, count in self.counts.items():
            if count < 0:
                raise UserError(f"data.{split} is a number of scenes and must be 0 or more, not {count}.")
        if not GRID_SIZE <= size <= _MAX_IMAGE_SIZE:
            raise UserError(
                f"data.size is a scene's side in pixels and must be from {GRID_SIZE} to {_MAX_IMAGE_SIZE}, not {size}."
            )

    def read(self) -> Corpus:
        """Return the corpus, after writing the images that are not yet in the cache."""
        series = f"v{VERSION}-seed{self.seed}"
        directory = get_cache_directory() / "scenes" / f"{series}-{self.size}px"
        examples = []
        uncached_scenes = {}
        for split, count in self.counts.items():
            for index in range(count):
                scene = make_scene(split, index, size=self.size, seed=self.seed)
                name = f"{split}-{index:05d}"
                path = directory / f"{name}.png"
                captions = tuple(caption.text for caption in scene.captions)
                examples.append(Example(name, path, captions, split, (f"scene:{series}-{name}",)))
                if not path.exists():
                    uncached_scenes[path] = scene
        if uncached_scenes:
            self._write_images(directory, uncached_scenes)
        return Corpus("scenes", f"generated scenes, version {VERSION}, seed {self.seed}", tuple(examples))

    def scene(self, example: Example) -> Scene:
        """Return the objects, boxes and mentions of `example`, which must come from this reader."""
        split, index = str(example.id).split("-")
        return make_scene(split, int(index), size=self.size, seed=self.seed)

    def _write_images(self, directory: Path, scenes: dict[Path, Scene]) -> None:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # Each file is written only once, because the feature store treats a rewritten image as modified.
            with FileLock(directory / ".lock"):
                remove_partial_files(directory)
                for path, scene in scenes.items():
                    if not path.exists():
                        with open_atomic(path) as file:
                            draw_scene(scene.background, scene.objects, self.size).save(file, "PNG", compress_level=1)
        except OSError as error:
            raise UserError(
                f"Cannot write the scenes to {directory}: {error.strerror}. "
                "Set CAPTIONER_CACHE to a writable directory."
            ) from error
