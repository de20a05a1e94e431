"""Resolution of the image paths in a table, which may have been written on another system."""

import ntpath
import os
from collections import defaultdict
from pathlib import Path, PurePosixPath, PureWindowsPath

from captioner.data.readers.records import normalize_unicode
from captioner.vision.image_files import IMAGE_SUFFIXES


class ImagePathResolver:
    """Resolves paths relative to `root`, or relative to `table_directory` if the result is under `root`."""

    def __init__(self, root: Path, table_directory: Path) -> None:
        self.root, self.table_directory = root, table_directory
        self._resolved_paths: dict[str, Path] = {}
        self._absolute_names: dict[Path, str] = {}
        self._directory_indexes: dict[Path, dict[str, list[Path]]] = {}

    def resolve_path(self, name: str) -> Path:
        """Return the file that the table's path `name` refers to, or its expected path if it is missing."""
        if name not in self._resolved_paths:
            self._resolved_paths[name] = self._locate_file(PurePosixPath(name.replace("\\", "/")))
        return self._resolved_paths[name]

    def find_collision(self, name: str) -> str | None:
        """Return an earlier absolute path that differs from the absolute path `name`, yet leads to the same file.

        That happens when the directories that tell the two apart are not under the root.
        """
        if not PureWindowsPath(name).anchor:
            return None
        image = self.resolve_path(name)
        earlier_name = self._absolute_names.setdefault(image, name)
        directories = {
            PureWindowsPath(ntpath.normpath(normalize_unicode(path))).parent for path in (name, earlier_name)
        }
        return earlier_name if len(directories) > 1 else None

    def _locate_file(self, name: PurePosixPath) -> Path:
        expected = Path(os.path.normpath(self.root / name))
        if os.path.isfile(expected):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return expected
        if name.is_absolute() or PureWindowsPath(name).drive:
            # The leading directories belong to another machine, so every tail of the path is a candidate.
            tails = [name.parts[start:] for start in range(1, len(name.parts))]
            # A file that is missing from its own directory must not resolve to one with that name in a parent.
            tails = next(([tail] for tail in tails if self._find_directory(tail[:-1]) and len(tail) > 1), tails)
        else:
            table_path = Path(os.path.normpath(self.table_directory / name))
            tails = [name.parts]
            if table_path.is_relative_to(self.root):
                tails.append(table_path.relative_to(self.root).parts)
        return next(filter(None, map(self._find_file, tails)), expected)

    def _find_file(self, parts: tuple[str, ...]) -> Path | None:
        """Return the unique file that matches `parts`, ignoring case, Unicode form and a missing image suffix."""
        path = self._find_entry(parts)
        return path if path and path.is_file() else None

    def _find_directory(self, parts: tuple[str, ...]) -> Path | None:
        path = self._find_entry(parts)
        return path if path and path.is_dir() else None

    def _find_entry(self, parts: tuple[str, ...]) -> Path | None:
        path = self.root
        for part in parts:
            matches = self._index_directory(path).get(normalize_unicode(part).casefold(), [])
            matches = [match for match in matches if match.name == part] or matches
            if len(matches) != 1:
                return None
            path = matches[0]
        return path

    def _index_directory(self, directory: Path) -> dict[str, list[Path]]:
        """Return the entries of `directory` by normalized name. An image is also listed by its stem."""
        if directory not in self._directory_indexes:
            entries = self._directory_indexes[directory] = defaultdict(list)
            for path in directory.iterdir() if directory.is_dir() else ():
                for name in {path.name, path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name}:
                    entries[normalize_unicode(name).casefold()].append(path)
        return self._directory_indexes[directory]
