"""The shared logic of the readers of a user's own data: grouping captions by image, and assigning splits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePath, PureWindowsPath

from captioner.data.corpus import Corpus, Example, Splits
from captioner.data.duplicates import aliases
from captioner.data.readers.image_paths import ImagePathResolver
from captioner.data.readers.records import build_sorted_corpus, normalize_unicode, reject_invalid_entries
from captioner.data.readers.table_file import Row
from captioner.data.split_names import find_plain_split, infer_splits
from captioner.data.splits import SeededSplits
from captioner.errors import UserError, format_list


class CorpusBuilder:
    """Collects captions by image. An id is the path below `root`, so moving `root` changes no id and no split.

    `use_paths` lets directory and file names assign splits. With `strict_directories`, a directory named exactly
    `train` is a split even if no other split has one.
    """

    def __init__(self, root: Path, *, use_paths: bool, strict_directories: bool = False) -> None:
        self.root, self.use_paths, self.strict_directories = root, use_paths, strict_directories
        self.captions: dict[Path, list[str]] = defaultdict(list)
        self.column_splits: dict[Path, str] = {}
        self.prompts: dict[Path, str] = {}
        self.written_paths: dict[Path, PurePath] = {}

    def add_image(self, image: Path, captions: Iterable[str]) -> None:
        """Append `captions` to those of `image`."""
        self.captions[image] += captions

    def add_table(self, file: Path, rows: list[Row], image_directory: Path) -> None:
        """Add the `rows` of the table `file`, whose image paths are relative to `image_directory`.

        One row of an image may set the split or the prompt for all its rows.
        """
        resolver = ImagePathResolver(image_directory, file.parent)
        collisions, problems, prompt_conflicts = [], [], []
        for row in rows:
            image = resolver.resolve_path(row.image)
            self.add_image(image, row.captions)
            self.written_paths.setdefault(image, PureWindowsPath(row.image))
            if other_name := resolver.find_collision(row.image):
                collisions.append(f"{row.location}: {row.image} and {other_name} would both be {image}")
            if row.split and row.split != (earlier_split := self.column_splits.setdefault(image, row.split)):
                problems.append(f"{row.location}: {row.image} is in {row.split}, and earlier in {earlier_split}")
            if row.prompt and row.prompt != (earlier_prompt := self.prompts.setdefault(image, row.prompt)):
                prompt_conflicts.append(
                    f"{row.location}: {row.image} has the prompt {row.prompt!r:.40}, and earlier {earlier_prompt!r:.40}"
                )
        reject_invalid_entries(file, prompt_conflicts, "give each image one prompt")
        reject_invalid_entries(
            file, collisions, "set data.root to the directory that holds the directories that differ"
        )
        if any(row.split for row in rows):
            problems += [
                f"{row.location}: it has no split"
                for row in rows
                if resolver.resolve_path(row.image) not in self.column_splits
            ]
        reject_invalid_entries(
            file, problems, "assign each image one split, or set data.split_column=none to generate the splits"
        )

    def build_corpus(self, name: str, column_source: str, splitter: SeededSplits) -> Corpus:
        """Return the corpus `name` of the added images.

        `column_source` describes the split column, and `splitter` generates the splits that are missing.
        """
        ids = {image: self._get_image_id(image) for image in self.captions}

        def build_splits(assigned: Mapping[Path, str], source: str) -> Splits:
            if not assigned:
                return splitter.assign_splits(ids.values())
            return splitter.fill_missing_splits({ids[image]: split for image, split in assigned.items()}, source)

        plain_splits = self._find_plain_splits() | self.column_splits
        assigned = self._assign_splits(plain_splits)
        source = column_source if self.column_splits or self.strict_directories else f"the image paths in {name}"
        splits = build_splits(assigned, source)
        examples = [
            Example(
                image_id,
                image,
                tuple(self.captions[image]),
                splits.by_id[image_id],
                aliases.from_file_name(image.name),
                self.prompts.get(image),
            )
            for image, image_id in ids.items()
        ]
        corpus = build_sorted_corpus(name, splits, examples)
        if plain_splits != assigned and len(plain_splits) in (0, len(ids)):
            try:
                return replace(corpus, previous_splits=build_splits(plain_splits, column_source))
            except UserError:
                pass  # There are too few images for that split, so no run has used it.
        return corpus

    def _assign_splits(self, plain_splits: dict[Path, str]) -> dict[Path, str]:
        """Return the split of every image, or of none. The split column outranks the paths."""
        splits = self.column_splits
        if self.use_paths and len(splits) < len(self.captions):
            relative_paths = {image: self._get_relative_path(image) for image in self.captions}
            splits = infer_splits(relative_paths, self.written_paths) | splits
        unassigned = [image for image in self.captions if image not in splits]
        if not splits or not unassigned:
            return splits
        if not plain_splits and set(splits.values()) == {"train"}:
            return {}  # Next to `beach`, `train_station` is a subject, and implies no held-out images.
        image, split = next(iter(splits.items()))
        raise UserError(
            f"Some images have a split, such as {image} ({split}), and these have none:\n{format_list(unassigned)}\n"
            "Move them into a directory named train, val or test, or set data.split_column=none to generate all splits."
        )

    def _find_plain_splits(self) -> dict[Path, str]:
        if not (self.use_paths and self.strict_directories):
            return {}
        splits = {image: find_plain_split(self._get_relative_path(image).parts[:-1]) for image in self.captions}
        return {image: split for image, split in splits.items() if split}

    def _get_relative_path(self, image: Path) -> PurePath:
        """Return the path of `image` below the root, or its file name if it is elsewhere."""
        relative_path = PurePath(str(image).removeprefix(f"{self.root}/"))
        return PurePath(image.name) if relative_path.is_absolute() else relative_path

    def _get_image_id(self, image: Path) -> str:
        text = str(image).removeprefix(f"{self.root}/")
        # A file name's bytes need not be UTF-8, but an id is written into results.
        return normalize_unicode(text.encode(errors="surrogateescape").decode(errors="backslashreplace"))
