"""The policy for output paths: replace only files that captioner wrote, unless the user asks."""

import os
from collections.abc import Callable
from pathlib import Path

from captioner.errors import UserError


def check_output_path(
    path: Path, is_generated: Callable[[Path], bool], overwrite: bool, option: str = "--overwrite"
) -> None:
    """Raise UserError if `path` cannot be written, or if writing it would destroy a file of the user's.

    `is_generated` tells whether captioner wrote an existing regular file. `option` is how the user sets `overwrite`.
    """
    if not os.path.lexists(path):
        ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    elif not path.is_file():
        raise UserError(f"Cannot write {path}: it exists and is not a regular file. Choose another output path.")
    elif overwrite or is_generated(path):
        ancestor = path.parent
    else:
        raise UserError(
            f"{path} exists and is not recognized as captioner's own output. "
            f"Move it, choose another output path, or pass {option} to replace it."
        )
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise UserError(f"Cannot write {path}: {ancestor} is not a writable directory. Choose another output path.")
