"""Reserves an export's directory, so that a failed or killed export leaves nothing that blocks its retry."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from captioner.errors import UserError
from captioner.storage.files import remove_partial_files, write_text

MARKER_FILE = ".incomplete-export"


def check_output_directory(directory: Path, file_names: Collection[str]) -> None:
    """Raise UserError unless `directory` is absent, empty, or holds only an incomplete export's `file_names`.

    Hidden entries, such as `.git`, do not count.
    """
    if not directory.exists():
        return
    own_names = {Path(name).parts[0] for name in file_names} if (directory / MARKER_FILE).is_file() else set()
    if not directory.is_dir() or any(
        not entry.name.startswith(".") and (entry.name not in own_names or entry.is_symlink())
        for entry in directory.iterdir()
    ):
        raise UserError(f"{directory} is not an empty directory. Choose a new one.")


@contextmanager
def reserve_output_directory(directory: Path, file_names: Collection[str]) -> Iterator[None]:
    """Mark `directory` as incomplete while the body writes `file_names` in it, and delete them if the body fails."""
    check_output_directory(directory, file_names)
    write_text(directory / MARKER_FILE, "`captioner export` has not finished writing this directory. Run it again.\n")
    _delete_files(directory, file_names)
    try:
        yield
    except BaseException:
        _delete_files(directory, file_names)
        (directory / MARKER_FILE).unlink()
        raise
    remove_partial_files(directory, MARKER_FILE)
    (directory / MARKER_FILE).unlink()


def _delete_files(directory: Path, file_names: Collection[str]) -> None:
    for path in (directory / name for name in file_names):
        path.unlink(missing_ok=True)
        remove_partial_files(path.parent, path.name)
        if path.parent != directory:
            with suppress(OSError):  # absent, or not yet empty
                path.parent.rmdir()
