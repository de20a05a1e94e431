"""The commands' results on standard output, and their usage errors, with control characters escaped."""

import argparse
import json
from typing import Any, NoReturn

from captioner.escaping import escape_line, escape_text
from captioner.storage.json_files import replace_non_finite


class ArgumentParser(argparse.ArgumentParser):
    """An argument parser that escapes the arguments quoted in its error messages."""

    def error(self, message: str) -> NoReturn:
        super().error(escape_line(message))


def print_row(*cells: object) -> None:
    """Print `cells` as one tab-separated line. Tabs and line breaks inside a cell are escaped too."""
    print(*(escape_line(str(cell)) for cell in cells), sep="\t")


def print_text(*paragraphs: str) -> None:
    """Print each of `paragraphs`, which may have several lines, with other control characters escaped."""
    print(*map(escape_text, paragraphs), sep="\n")


def print_json(value: Any) -> None:
    """Print `value` as strict ASCII JSON. Non-finite numbers become null."""
    print(json.dumps(replace_non_finite(value), indent=1, allow_nan=False))
