"""Rasterization of a generated scene. Integer arithmetic makes its pixels the same on every platform."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captioner.data.synthetic.layout import COLORS, Background, SceneObject


def draw_scene(background: Background, objects: Sequence[SceneObject], size: int) -> Image.Image:
    """Return an RGB image of `size` pixels per side that shows `objects` on `background`."""
    row = np.arange(size)[:, None, None]
    gradient = (np.array(background.top) * (size - row) + np.array(background.bottom) * row) // size
    pixels = gradient.astype(np.uint8).repeat(size, axis=1)
    for scene_object in objects:
        x0, y0, x1, y1 = scene_object.box
        pixels[y0:y1, x0:x1][_build_shape_mask(scene_object.shape, x1 - x0, y1 - y0)] = COLORS[scene_object.color]
    return Image.fromarray(pixels)


def _build_shape_mask(shape: str, width: int, height: int) -> NDArray[np.bool_]:
    """Return the [height, width] mask of a `shape` that touches all four sides of its box."""
    rows, columns = np.indices((height, width), dtype=np.int64)
    # Distances from the center, scaled so that both are `edge` at the box's sides.
    edge = width * height
    x, y = abs(2 * columns + 1 - width) * height, abs(2 * rows + 1 - height) * width
    match shape:
        case "circle":
            return x * x + y * y <= edge * edge
        case "triangle":
            return x <= (rows + 1) * width + height // 2
        case "diamond":
            return x + y <= edge + max(width, height) // 2
        case "cross":
            return 3 * np.minimum(x, y) <= edge
        case _:
            return np.ones((height, width), dtype=np.bool_)
