"""Strict JSON encoding, and JSON parsing that reports errors as `UserError`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captioner.errors import UserError
from captioner.storage.files import open_atomic, read_text

MAX_JSON_DEPTH = 100


def replace_non_finite(value: Any) -> Any:
    """Return a copy of the JSON-serializable `value` with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def encode_json(value: Any) -> bytes:
    """Return `value` as strict, indented UTF-8 JSON. Non-finite numbers become null."""
    text = json.dumps(replace_non_finite(value), indent=1, ensure_ascii=False, allow_nan=False)
    return f"{text}\n".encode(errors="backslashreplace")  # A file name may contain lone surrogates.


def write_json(path: Path, value: Any) -> None:
    """Write `encode_json(value)` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(encode_json(value))


def read_json(path: Path) -> Any:
    """Return the content of the JSON file `path`, or raise UserError."""
    return parse_json(read_text(path), path)


def parse_json(text: str | bytes, source: object) -> Any:
    """Parse `text`, or raise a UserError that names `source`.

    Nesting is limited to `MAX_JSON_DEPTH` levels, so callers may traverse the result recursively.
    """
    depth_message = f"{source} is nested more than {MAX_JSON_DEPTH} levels deep. Check that it is the intended file."
    try:
        value = json.loads(text)
    except RecursionError:
        raise UserError(depth_message) from None
    except ValueError as error:  # Also raised for an integer with thousands of digits.
        raise UserError(f"{source} is not valid JSON: {error}. Fix the file or download it again.") from error
    containers = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_JSON_DEPTH):
        if not containers:
            break
        children = (container.values() if type(container) is dict else container for container in containers)
        containers = [item for items in children for item in items if type(item) is dict or type(item) is list]
    if containers:
        raise UserError(depth_message)
    return value
