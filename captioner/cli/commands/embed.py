"""`captioner embed RUN IMAGE_OR_DIRECTORY... --out FILE.npz`"""

import logging
from pathlib import Path

from captioner.cli.commands.arguments import (
    add_images_argument,
    add_skip_option,
    build_run_parser,
    collect_images,
    load_run,
)
from captioner.cli.commands.outputs import add_overwrite_option, check_out_option, is_embedding_file
from captioner.storage.files import open_atomic

_DESCRIPTION = """Export a Boltzmann machine's joint layer, given each image alone.

The file is for numpy.load. It holds `images`, their paths, and `joint`, a row of float32 for each."""

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = build_run_parser("embed", _DESCRIPTION, ensemble=False)
    add_images_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    add_skip_option(parser)
    add_overwrite_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.out.suffix.lower() != ".npz":
        parser.error(f"--out must end in .npz; got {arguments.out}")
    check_out_option(arguments, is_embedding_file)

    import numpy as np

    images, captioner = collect_images(arguments.images, arguments), load_run(arguments)
    joint = captioner.joint(images)
    with open_atomic(arguments.out) as file:
        np.savez(file, images=np.array([str(image) for image in images]), joint=joint.numpy())
    log.info("Wrote %d rows of width %d to %s", *joint.shape, arguments.out)
