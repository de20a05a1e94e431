"""The output of `search` and `words`."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from captioner.cli.console import print_json, print_row

if TYPE_CHECKING:
    from captioner.inference.search import Match


def add_match_options(parser: argparse.ArgumentParser, record_format: str) -> None:
    parser.add_argument("--top", type=int, default=10, metavar="N", help="the number of results; default: 10")
    parser.add_argument("--json", action="store_true", help=f"print a list of {record_format}")


def print_matches(item_key: str, matches: Sequence["Match"], arguments: argparse.Namespace) -> None:
    """Print `matches` as rows, or if `arguments.json` as objects that hold each item under `item_key`."""
    if arguments.json:
        print_json([{item_key: str(item), "score": score} for item, score in matches])
        return
    for item, score in matches:
        print_row(item, f"{score:.3f}")
