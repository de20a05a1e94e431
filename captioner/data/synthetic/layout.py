"""The background and objects of a generated scene."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

Rgb = tuple[int, int, int]
Box = tuple[int, int, int, int]

COLORS: dict[str, Rgb] = {
    "red": (220, 30, 30),
    "orange": (250, 135, 15),
    "yellow": (245, 220, 10),
    "green": (30, 165, 50),
    "cyan": (20, 210, 220),
    "blue": (35, 75, 235),
    "purple": (140, 45, 195),
    "pink": (250, 120, 190),
}
SHAPES = ("circle", "square", "triangle", "diamond", "cross")
# Objects are aligned to a grid of this many cells per side, so that a scene is the same at every image size.
GRID_SIZE = 32
_CELLS_BY_SIZE = {"small": 7, "large": 12}
_GRAY_LEVEL_BY_TONE = {"dark": 20, "light": 185}


@dataclass(frozen=True, slots=True)
class SceneObject:
    """One object. `box` is its tight `(x0, y0, x1, y1)` in pixels, with `x1` and `y1` exclusive."""

    color: str
    shape: str
    size: str
    box: Box


@dataclass(frozen=True, slots=True)
class Background:
    """A vertical gradient from the color `top` to the color `bottom`. `tone` is `dark` or `light`."""

    tone: str
    top: Rgb
    bottom: Rgb


class SeededRandom:
    """A random generator that uses only `random()`, the one method whose sequence Python keeps between versions."""

    def __init__(self, seed: str) -> None:
        self._sample_uniform = random.Random(seed).random

    def sample_integer(self, limit: int) -> int:
        """Return an integer in [0, `limit`)."""
        return int(self._sample_uniform() * limit)

    def choose_item[T](self, items: Sequence[T]) -> T:
        """Return one of `items`."""
        return items[self.sample_integer(len(items))]

    def permute_items[T](self, items: Sequence[T]) -> list[T]:
        """Return `items` in a random order."""
        return sorted(items, key=lambda _: self._sample_uniform())


def sample_background(rng: SeededRandom, split_index: int) -> Background:
    """Return a background whose top row's blue level is `split_index` modulo 3.

    The difference is invisible, and guarantees that images of different splits are never equal.
    """
    tone = rng.choose_item(list(_GRAY_LEVEL_BY_TONE))

    def sample_color() -> Rgb:
        gray = _GRAY_LEVEL_BY_TONE[tone] + rng.sample_integer(45)
        return gray + rng.sample_integer(20), gray + rng.sample_integer(20), gray + rng.sample_integer(20)

    red, green, blue = sample_color()
    return Background(tone, (red, green, blue - blue % 3 + split_index), sample_color())


def sample_objects(rng: SeededRandom, image_size: int) -> tuple[SceneObject, ...]:
    """Return one to three objects that do not touch, from left to right, for an image of `image_size` pixels per side.

    Their colors differ, so that no mention is ambiguous.
    """
    colors = rng.permute_items(list(COLORS))[: rng.choose_item((1, 2, 2, 3, 3))]
    sizes = [rng.choose_item(list(_CELLS_BY_SIZE)) for _ in colors]
    grid_boxes = _sample_grid_boxes(rng, [_CELLS_BY_SIZE[size] for size in sizes])
    objects = []
    for color, size, grid_box in zip(colors, sizes, grid_boxes, strict=True):
        x0, y0, x1, y1 = (cell * image_size // GRID_SIZE for cell in grid_box)
        objects.append(SceneObject(color, rng.choose_item(SHAPES), size, (x0, y0, x1, y1)))
    return tuple(sorted(objects, key=lambda scene_object: scene_object.box))


def _sample_grid_boxes(rng: SeededRandom, sides: list[int]) -> list[Box]:
    """Return squares with the lengths `sides`, in grid cells, that do not touch. This is rejection sampling."""
    boxes: list[Box] = []
    while len(boxes) < len(sides):
        side = sides[len(boxes)]
        x, y = (1 + rng.sample_integer(GRID_SIZE - side - 1) for _ in range(2))
        is_disjoint = all(x > x1 or x + side < x0 or y > y1 or y + side < y0 for x0, y0, x1, y1 in boxes)
        # A collision discards all boxes, because the earlier ones may leave no room.
        boxes = [*boxes, (x, y, x + side, y + side)] if is_disjoint else []
    return boxes
