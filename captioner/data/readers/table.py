"""`data=table`: a user's table of image names and captions."""

from pathlib import Path

from captioner.data.corpus import Corpus
from captioner.data.readers.columns import NO_COLUMN, ColumnNames
from captioner.data.readers.corpus_builder import CorpusBuilder
from captioner.data.readers.layout import make_absolute, require_image_directory
from captioner.data.readers.table_file import read_table_file
from captioner.data.splits import SeededSplits
from captioner.registry import register


@register("data", "table")
class TableReader:
    """Reads the table `file`. `root` is the image directory, by default the directory of `file`.

    The `*_column` parameters name its columns. A split column or the image paths assign the splits; `val_share`,
    `test_share` and `seed` generate those that are missing. docs/own-data.md has the rules.
    """

    def __init__(
        self,
        file: str | Path,
        root: str | Path | None = None,
        image_column: str | None = None,
        caption_column: str | None = None,
        split_column: str | None = None,
        val_share: float = 0.1,
        test_share: float = 0.1,
        seed: int = 0,
        prompt_column: str | None = None,
    ) -> None:
        self.file = make_absolute(file)
        self.root = self.file.parent if root is None else make_absolute(root)
        self.column_names = ColumnNames(image_column, caption_column, split_column, prompt_column)
        self.splitter = SeededSplits(val_share, test_share, seed)

    def read(self) -> Corpus:
        rows = read_table_file(self.file, self.column_names)
        builder = CorpusBuilder(require_image_directory(self.root), use_paths=self.column_names.split != NO_COLUMN)
        builder.add_table(self.file, rows, builder.root)
        return builder.build_corpus(self.file.name, f"the split column of {self.file.name}", self.splitter)
