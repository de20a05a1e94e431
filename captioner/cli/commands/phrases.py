"""The output of `align` and `caption --regions`: phrases with their boxes."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from captioner.cli.commands.outputs import (
    PICTURE_FORMATS,
    add_overwrite_option,
    check_out_option,
    is_picture,
    save_picture,
)
from captioner.cli.console import print_json, print_row
from captioner.errors import UserError

if TYPE_CHECKING:
    from captioner.grounding.phrases import Phrase
    from captioner.grounding.region_captions import RegionCaption


def add_picture_option(parser: argparse.ArgumentParser) -> None:
    def parse_picture_path(text: str) -> Path:
        if Path(text).suffix.lower() not in PICTURE_FORMATS:
            raise argparse.ArgumentTypeError(f"must end in one of {', '.join(PICTURE_FORMATS)}; got {text}")
        return Path(text)

    parser.add_argument(
        "--out", type=parse_picture_path, metavar="PICTURE", help="draw each phrase and its box in one colour"
    )
    add_overwrite_option(parser)


def check_picture_option(image: Path, arguments: argparse.Namespace) -> None:
    """Raise UserError if `arguments.out` is the input `image`, or another file that must not be replaced."""
    if arguments.out is not None and arguments.out.exists() and image.exists() and arguments.out.samefile(image):
        raise UserError(f"--out would replace the input image {image}. Pass another path.")
    check_out_option(arguments, is_picture)


def print_phrases(phrases: Sequence["Phrase | RegionCaption"], image: Path, arguments: argparse.Namespace) -> None:
    """Print `phrases`, and draw them on `image` if `arguments.out` is set. Call `check_picture_option` first."""
    if arguments.out is not None:
        from captioner.grounding.picture import draw

        save_picture(draw(image, phrases), arguments.out)
    if arguments.json:
        print_json([phrase._asdict() for phrase in phrases])
        return
    for phrase in phrases:
        print_row(phrase.phrase, " ".join(f"{edge:.0f}" for edge in phrase.box), f"{phrase.score:.3f}")
