"""`captioner download flickr8k|coco|karpathy [DIRECTORY]`"""

import argparse
import shlex
from pathlib import Path

from captioner.cli.commands.outputs import add_overwrite_option
from captioner.cli.console import ArgumentParser, print_row
from captioner.data.archives import ARCHIVES, download_archive

_DESCRIPTION = """Download, verify and unpack a public data set. Its photos are for research, on their owners' terms.

  flickr8k   images, captions and split lists (1 GB)
  coco       COCO 2014's images and captions, with Karpathy's splits (20 GB)
  karpathy   Karpathy's captions and splits of COCO, Flickr8k and Flickr30k, without images (37 MB)

Unpacking doubles the disk usage. After an interruption, the same command reuses the complete archives."""


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="captioner download", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=ARCHIVES)
    parser.add_argument("directory", nargs="?", type=Path, metavar="DIRECTORY", help="default: data/NAME")
    add_overwrite_option(parser)
    arguments = parser.parse_args(argv)
    directory = (arguments.directory or Path("data", arguments.name)).expanduser()
    for archive in ARCHIVES[arguments.name]:
        download_archive(archive, directory, arguments.overwrite)
    overrides = [f"data.root={directory}"]
    if arguments.name == "karpathy":
        overrides = [f"data.root={directory / 'dataset_coco.json'}", "data.images=COCO"]
    print_row("The archives may now be deleted. To train:")
    print_row("  " + shlex.join(["captioner", "train", f"data={arguments.name}", *overrides]))
