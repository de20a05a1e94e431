"""Table cells that hold a serialized list of captions."""

import ast
import json
import re
import warnings
from typing import Any

_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
# Python's list and tuple, and NumPy's array, which has no commas.
_PYTHON_SEQUENCE = re.compile(
    rf"\[\s*(?:{_STRING}\s*+,?\s*+)*+\]|\(\s*(?:{_STRING}\s*,\s*)++{_STRING}?\s*\)", re.DOTALL
)
_LIST_START = re.compile(rf"\[\s*(?:{_STRING}\s*,\s*(?:['\"]|None|nan)|[\[{{]\s*['\"\[{{])", re.DOTALL)


def parse_list_cell(cell: str) -> list[Any]:
    """Return the items of `cell` if it is a list as JSON, pandas or NumPy write one, and otherwise `[cell]`.

    Text such as `[Untitled] a dog` is one item. Raises `ValueError` for a list that is truncated or malformed.
    """
    if re.match(r'\[\s*"', cell):
        try:
            return list(json.loads(cell, strict=False, parse_constant=lambda _: None))
        except (ValueError, RecursionError):
            pass
    if _PYTHON_SEQUENCE.fullmatch(cell):
        try:
            with warnings.catch_warnings(action="ignore"):  # An unknown escape sequence is kept as text.
                return [ast.literal_eval(item.replace("\n", " ")) for item in re.findall(_STRING, cell, re.DOTALL)]
        except SyntaxError as error:
            raise ValueError(f"the list {cell!r:.60} has an invalid string ({error.msg})") from error
    if _LIST_START.match(cell):
        raise ValueError(f"{cell!r:.60} starts like a list, but is not a complete list of strings")
    return [cell]
