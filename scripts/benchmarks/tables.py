"""Prints Markdown tables, bypassing the redirection that silences the peers."""

import sys


def print_row(*cells: object) -> None:
    """Print one row, with each float to three significant digits or more."""
    texts = (f"{cell:,.{(cell < 100) + (cell < 10)}f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", file=sys.__stdout__, flush=True)


def print_header(*columns: str) -> None:
    print(file=sys.__stdout__)
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_rates(name: str, rate: float, peer_rate: float, *notes: str) -> None:
    print_row(name, rate, peer_rate, f"{rate / peer_rate:.1f}x", *notes)
