"""Escapes control characters, so that a terminal displays untrusted text and does not interpret it."""

_JOINERS = "\u200c\u200d"  # These are part of Persian and Indic spelling.


def escape_line(text: str) -> str:
    """Return `text` as one line, with each unprintable character replaced by its Python escape sequence."""
    return "".join(char if char.isprintable() or char in _JOINERS else repr(char)[1:-1] for char in text)


def escape_text(text: str) -> str:
    """Apply `escape_line` to each line of `text`, and keep the line breaks."""
    return "\n".join(map(escape_line, text.split("\n")))
