"""The exception for invalid user input, and the formatting of its messages."""

from collections.abc import Sequence

from captioner.escaping import escape_line, escape_text


class UserError(Exception):
    """Invalid user input. The message names the cause and the fix, and the commands print it without a traceback."""

    def __str__(self) -> str:
        """Return the message with control characters escaped, because it may quote file names and file content."""
        return escape_text(super().__str__())


def format_list(items: Sequence[object], limit: int = 20) -> str:
    """Return the first `limit` of `items` as indented lines for a message, followed by the number omitted."""
    lines = [f"  {escape_line(str(item))}" for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"  ... and {len(items) - limit} more")
    return "\n".join(lines)
