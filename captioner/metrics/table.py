"""Formats scores as plain text for a terminal."""

from collections.abc import Mapping, Sequence


def format_table(scores: Mapping[str, float | None], intervals: Mapping[str, Sequence[float]] | None = None) -> str:
    """Return a table of `scores`, unscaled and in their order, with the interval of each that is in `intervals`."""
    intervals = intervals or {}
    rows = [["metric", "value", "95% interval" if intervals else ""]]
    for name, value in scores.items():
        rows.append([name, format_number(value), format_interval(intervals[name]) if name in intervals else ""])
    return format_rows(rows)


def format_rows(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as a table whose first column is left-aligned and whose other columns are right-aligned."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows)
    return "\n".join(line.rstrip() for line in lines)


def format_number(value: float | None) -> str:
    """Return the score `value` as text. None stands for a non-finite score, as in metrics.json."""
    if value is None:
        return "not finite"
    return str(value) if isinstance(value, int) else f"{value:.4f}"


def format_interval(interval: Sequence[float]) -> str:
    """Return `interval` as "[low, high]"."""
    return f"[{', '.join(map(format_number, interval))}]"
