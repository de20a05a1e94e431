"""Detection of the image, caption, split and prompt columns of a table."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from captioner.data.readers.records import normalize_unicode
from captioner.metrics.annotation_flags import FLAGS

NO_COLUMN = "none"
# By role, the patterns of normalized column names. A later pattern applies only if no column matches an earlier one.
_DEFAULT_PATTERNS = {
    "image": (r"(image|img|photo|picture)(file)?(name|path)?|file(name|path)?|path", r"(image|img|photo)id", "id|name"),
    "caption": (r"captions?\d*", r"(text|sentence|comment|description)s?\d*", "raw|alt|alttext|prompt"),
    "split": ("split|subset|partition", "set"),
    "prompt": (),  # read only if it is configured
}


class ColumnIndices(NamedTuple):
    """The indices of a table's columns in its header."""

    image: int
    captions: list[int]
    split: int | None
    flags: dict[str, int]  # VizWiz's annotation flags, by name
    prompt: int | None


class ColumnNames(NamedTuple):
    """The column names that the user configured. None selects the default patterns, and `NO_COLUMN` no column."""

    image: str | None = None
    caption: str | None = None
    split: str | None = None
    prompt: str | None = None

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` name both an image column and a caption column."""
        return bool(self._match_columns("image", cells) and self._match_columns("caption", cells))

    def find_indices(self, header: Sequence[str]) -> ColumnIndices:
        """Return the columns' indices in `header`. Raise `ValueError` if a column is missing or ambiguous."""
        indices_by_role = {role: self._match_columns(role, header) for role in _DEFAULT_PATTERNS}
        for role, indices in indices_by_role.items():
            names = [header[index].strip() for index in indices]
            configured_name = getattr(self, role)
            if not indices and (role in ("image", "caption") or configured_name not in (None, NO_COLUMN)):
                actual = ", ".join(f"{name.strip()!r:.40}" for name in header[:20])
                expected = f"{role} column" if configured_name is None else f"column {configured_name!r}"
                raise ValueError(f"there is no {expected} among {actual}. Set data.{role}_column=NAME")
            if len(set(map(_normalize_name, names))) < len(names) and role != "caption":
                raise ValueError(f"there are two columns {names[-1]!r}. Rename one")
            # Numbered columns, such as caption_1 and caption_2, are all read.
            if len({_normalize_name(name).rstrip("0123456789") if role == "caption" else name for name in names}) > 1:
                alternatives = " or ".join(map(repr, names))
                raise ValueError(f"the {role} column could be {alternatives}. Set data.{role}_column=NAME")
        flags = {
            flag: index
            for flag in FLAGS
            for index, name in enumerate(header)
            if _normalize_name(name) == _normalize_name(flag)
        }
        split_index, prompt_index = (next(iter(indices_by_role[role]), None) for role in ("split", "prompt"))
        if prompt_index in indices_by_role["caption"]:
            raise ValueError(f"{self.prompt!r} is both the prompt and the caption column. Set data.caption_column=NAME")
        return ColumnIndices(indices_by_role["image"][0], indices_by_role["caption"], split_index, flags, prompt_index)

    def _match_columns(self, role: str, header: Sequence[str]) -> list[int]:
        configured_name = getattr(self, role)
        if configured_name == NO_COLUMN:
            return []
        patterns = _DEFAULT_PATTERNS[role] if configured_name is None else [re.escape(_normalize_name(configured_name))]
        for pattern in patterns:
            if indices := [index for index, name in enumerate(header) if re.fullmatch(pattern, _normalize_name(name))]:
                return indices
        return []


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.#\ufeff-]", "", normalize_unicode(name).casefold())
