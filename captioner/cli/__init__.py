"""The `captioner` console script. It imports only the module of the requested command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from captioner.cli.console import ArgumentParser
from captioner.runtime.console import configure_logging, exit_on_user_error
from captioner.runtime.garbage_collection import reduce_full_collections

COMMANDS = {
    "train": "train a model, or resume a run",
    "check": "validate a data set before training",
    "download": "download and unpack a public data set",
    "extract": "fill the feature store ahead of training",
    "evaluate": "score a run on a split",
    "caption": "caption images with a run",
    "align": "find the boxes of a sentence's phrases in an image",
    "search": "find the best images for a sentence, or sentences for an image",
    "ground": "score a run's boxes and region captions against ground-truth boxes",
    "words": "list a word's nearest neighbours in a run's embedding",
    "tag": "list images' most probable words, with a Boltzmann machine",
    "dream": "animate the images nearest to a Boltzmann machine's Gibbs chain",
    "embed": "export a Boltzmann machine's joint layer for images",
    "report": "write an HTML page of scores, curves and captions",
    "export": "write a model to share: safetensors, JSON and a model card",
    "score": "score a COCO results file against references",
    "compare": "test whether two sets of captions differ by more than chance",
    "summarize": "print the mean and spread of scores over runs",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv` names. The default is the process's own arguments."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = ArgumentParser(
        prog="captioner",
        usage="captioner COMMAND ...",
        description="commands:\n" + "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        epilog="`captioner COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    configure_logging()
    reduce_full_collections()
    with exit_on_user_error():
        import_module(f"captioner.cli.commands.{command}").main(argv[1:])
