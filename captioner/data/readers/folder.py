"""`data=folder`: a user's directory of images, with caption files next to them."""

import logging
from pathlib import Path

from captioner.data.corpus import Corpus
from captioner.data.readers.columns import NO_COLUMN, ColumnNames
from captioner.data.readers.corpus_builder import CorpusBuilder
from captioner.data.readers.layout import make_absolute, require_image_directory
from captioner.data.readers.records import clean_captions, normalize_unicode, read_numbered_lines
from captioner.data.readers.table_file import read_table_file
from captioner.data.splits import SeededSplits
from captioner.errors import UserError, format_list
from captioner.registry import register
from captioner.vision.image_files import IMAGE_SUFFIXES, list_visible_files

_METADATA_FILES = ("metadata.csv", "metadata.jsonl")

log = logging.getLogger(__name__)


@register("data", "folder")
class DirectoryReader:
    """Reads Hugging Face's `metadata.csv` or `metadata.jsonl` files under `root`, or else `photo.txt` per `photo.jpg`.

    The `*_column` parameters name the columns of the metadata files. A split column or the directory names assign the
    splits; `val_share`, `test_share` and `seed` generate those that are missing. docs/own-data.md has the rules.
    """

    def __init__(
        self,
        root: str | Path,
        image_column: str | None = None,
        caption_column: str | None = None,
        split_column: str | None = None,
        val_share: float = 0.1,
        test_share: float = 0.1,
        seed: int = 0,
        prompt_column: str | None = None,
    ) -> None:
        self.root = make_absolute(root)
        self.column_names = ColumnNames(image_column, caption_column, split_column, prompt_column)
        self.splitter = SeededSplits(val_share, test_share, seed)

    def read(self) -> Corpus:
        root = require_image_directory(self.root)
        builder = CorpusBuilder(root, use_paths=self.column_names.split != NO_COLUMN, strict_directories=True)
        files = list_visible_files(root)
        if tables := [file for file in files if file.name.lower() in _METADATA_FILES]:
            self._read_tables(builder, tables)
        elif self.column_names.prompt not in (None, NO_COLUMN):
            raise UserError(
                f"data.prompt_column={self.column_names.prompt} needs a {' or '.join(_METADATA_FILES)}, "
                f"and {root} has none."
            )
        else:
            self._read_text_files(builder, files)
        return builder.build_corpus(root.name, "the data set's own folders or split column", self.splitter)

    def _read_tables(self, builder: CorpusBuilder, tables: list[Path]) -> None:
        for table in tables:
            if sum(other.parent == table.parent for other in tables) > 1:
                raise UserError(f"{table.parent} holds both {' and '.join(_METADATA_FILES)}. Remove one.")
            builder.add_table(table, read_table_file(table, self.column_names), table.parent)

    def _read_text_files(self, builder: CorpusBuilder, files: list[Path]) -> None:
        text_files = {
            normalize_unicode(str(file.with_suffix(""))): file for file in files if file.suffix.lower() == ".txt"
        }
        unused_files, errors = set(text_files.values()), []
        for image in (file for file in files if file.suffix.lower() in IMAGE_SUFFIXES):
            with_suffix, without_suffix = normalize_unicode(str(image)), normalize_unicode(str(image.with_suffix("")))
            text_file = text_files.get(with_suffix) or text_files.get(without_suffix)
            unused_files -= {text_file}
            try:
                lines = [line for _, line in read_numbered_lines(text_file)] if text_file else []
                builder.add_image(image, clean_captions(lines))
            except UserError as error:
                errors.append(error)
        if errors:
            raise UserError(f"Cannot read {len(errors)} of the caption files:\n{format_list(errors)}")
        if len(unused_files) == len(text_files):
            raise UserError(
                f"{builder.root} holds no photo.jpg with a photo.txt beside it, and no {' or '.join(_METADATA_FILES)}. "
                "Correct data.root, or pass data=table data.file=FILE if the captions are in another table."
            )
        if unused_files:
            log.warning(
                "These files have no image of a known format beside them:\n%s", format_list(sorted(unused_files))
            )
