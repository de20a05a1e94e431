"""The arguments shared by the commands that load a run."""

import argparse
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from captioner.cli.console import ArgumentParser
from captioner.errors import UserError, format_list

if TYPE_CHECKING:
    from captioner.inference.captioner import Captioner

DECODING_HELP = """  decode=greedy|beam|sample  and its options, as in decode.beam_size=5 or decode.top_p=0.9
  rerank=consensus|alignment rerank the search's candidate captions"""


def build_run_parser(command: str, description: str, ensemble: bool = True) -> argparse.ArgumentParser:
    """Return the parser of `command`, with the arguments that `load_run` reads. `ensemble` adds `--ensemble`."""
    parser = ArgumentParser(
        prog=f"captioner {command}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory, checkpoint, export or hub repository")
    parser.set_defaults(ensemble=[])
    if ensemble:
        parser.add_argument(
            "--ensemble", type=Path, action="append", metavar="RUN", help="add this run to an ensemble; repeatable"
        )
    parser.add_argument(
        "--regions-file", type=Path, metavar="PATH", help="replaces the run's file of boxes, features or weights"
    )
    add_trust_option(parser)
    return parser


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="import classes that the run names outside captioner")


def add_prompt_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="for a vision-language model; default: the run's own")


def add_skip_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-bad", action="store_true", help="skip images that cannot be read, and list them")


def add_images_argument(parser: argparse.ArgumentParser, value_type: type = Path) -> None:
    parser.add_argument(
        "images", nargs="+", type=value_type, metavar="IMAGE_OR_DIRECTORY", help="directories are searched recursively"
    )


def collect_images(paths: Iterable[Path], arguments: argparse.Namespace) -> list[Path]:
    """Return the image files that `paths` name or contain, without the unreadable ones if `arguments.skip_bad`."""
    from captioner.vision.image_files import IMAGE_SUFFIXES, find_images
    from captioner.vision.images import find_image_errors

    if arguments.run.suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"RUN comes first, before the images; got the image {arguments.run}.")
    images = find_images(paths)
    errors = find_image_errors(images) if arguments.skip_bad else [None] * len(images)
    if summaries := [error.summary for error in errors if error]:
        if len(summaries) == len(images):
            raise UserError(f"None of the images can be read:\n{format_list(summaries)}")
        logging.getLogger(__name__).warning("Skipped %d of the images:\n%s", len(summaries), format_list(summaries))
    return [image for image, error in zip(images, errors, strict=True) if error is None]


def load_run(arguments: argparse.Namespace) -> "Captioner":
    """Return the model that the `arguments` of `build_run_parser` name."""
    from captioner.inference.captioner import Captioner

    runs = [arguments.run, *arguments.ensemble]
    return Captioner.load(runs, trust_code=arguments.trust_code, regions_file=arguments.regions_file)
