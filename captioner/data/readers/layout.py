"""Lookup of a data set's files among the paths that unpacking its archives can produce."""

import os
from collections.abc import Sequence
from pathlib import Path

from captioner.errors import UserError, format_list

# Archive managers unpack into a directory named after the archive; `unzip` and `tar` do not.
_KAGGLE_IMAGES = ("Images", "archive/Images")
KAGGLE_TABLES = ("captions.txt", "results.csv")
KAGGLE_CAPTIONS = ("captions.txt", "archive/captions.txt")
FLICKR8K_IMAGES = ("Flickr8k_Dataset/Flicker8k_Dataset", "Flicker8k_Dataset", "Flickr8k_Dataset", *_KAGGLE_IMAGES)
FLICKR30K_IMAGES = (
    *("flickr30k-images/flickr30k-images", "flickr30k-images"),
    *(f"{prefix}flickr30k_images{suffix}" for prefix in ("", "archive/") for suffix in ("/flickr30k_images", "")),
    *_KAGGLE_IMAGES,
)


def make_absolute(path: str | Path) -> Path:
    """Return `path` as an absolute path. Symbolic links stay unresolved, so that messages show the user's path."""
    return Path(str(path)).expanduser().absolute()  # Hydra parses a directory name such as 2017 as a number.


def find_path(root: Path, candidates: Sequence[str]) -> Path | None:
    """Return the first of the relative paths `candidates` that exists under the directory `root`, or None."""
    _require_directory(root, "the directory that the data set was unpacked into")
    return next((root / candidate for candidate in candidates if (root / candidate).exists()), None)


def require_path(root: Path, candidates: Sequence[str], description: str, archive: str) -> Path:
    """Return `find_path(root, candidates)`, or raise `UserError` with the path's `description` and its `archive`."""
    path = find_path(root, candidates)
    if path is None:
        raise UserError(
            f"Cannot find {description} in {root}. Looked for:\n{format_list(candidates)}\n"
            f"Unpack {archive} there, or correct data.root."
        )
    return path


def require_image_directory(root: Path) -> Path:
    """Return `root` normalized, or raise `UserError` if it is not a directory."""
    _require_directory(root, "the directory of the images")
    return Path(os.path.normpath(root))


def _require_directory(root: Path, description: str) -> None:
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{root} {problem}. Set data.root to {description}.")
