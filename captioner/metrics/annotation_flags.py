"""VizWiz's flags for annotations that are not captions. Its own scorer drops them (Gurari et al., 2020)."""

from collections.abc import Mapping
from typing import Any

FLAGS = ("is_precanned", "is_rejected")


def is_flagged(annotation: Mapping[str, Any]) -> bool:
    """Return whether `annotation` is a canned text or spam. A flag may be a Boolean, a number or text."""
    values = (annotation.get(flag) for flag in FLAGS)
    return any(value.strip().lower() in ("true", "1", "1.0") if isinstance(value, str) else value for value in values)
