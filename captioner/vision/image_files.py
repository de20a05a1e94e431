"""Finds image files in directories."""

from collections.abc import Iterable
from pathlib import Path

from captioner.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by its visible image files, at any depth and sorted by name.

    Raises `UserError` if a path does not exist, or is a directory with no images.
    """
    images = []
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no image or directory {path}. Check the path.")
        if not path.is_dir():
            images.append(path)
        elif files := [file for file in list_visible_files(path) if file.suffix.lower() in IMAGE_SUFFIXES]:
            images += files
        else:
            raise UserError(f"{path} holds no images. The supported suffixes are {', '.join(sorted(IMAGE_SUFFIXES))}.")
    return images


def list_visible_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """Return the files under `directory` at any depth, sorted by name, without hidden files and directories.

    A symbolic link to a directory is followed, unless it resolves to one of `ancestors` and so forms a cycle.
    """
    resolved = directory.resolve()
    if resolved in ancestors:
        return []
    files = []
    for path in sorted(path for path in directory.iterdir() if not path.name.startswith(".")):
        files += list_visible_files(path, (*ancestors, resolved)) if path.is_dir() else [path]
    return files
