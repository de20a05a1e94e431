"""`captioner dream RUN DIRECTORY WORDS --out FILE.gif`"""

import logging
from pathlib import Path

from captioner.cli.commands.arguments import add_skip_option, build_run_parser, collect_images, load_run
from captioner.cli.commands.outputs import add_overwrite_option, check_out_option, is_animation

_DESCRIPTION = """Clamp words in a Boltzmann machine, run its Gibbs chain, and animate the nearest images.

  captioner dream RUN photos/ "dog snow" --out dream.gif

The images' features are kept in the feature store, so only their first use is slow."""

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = build_run_parser("dream", _DESCRIPTION, ensemble=False)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="the candidate images; searched recursively")
    parser.add_argument("words", nargs="+", metavar="WORDS", help="words, or a sentence")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.gif")
    parser.add_argument("--steps", type=int, default=30, metavar="N", help="Gibbs steps, one frame each; default: 30")
    parser.add_argument("--top", type=int, default=4, metavar="N", help="images per frame, up to 20; default: 4")
    parser.add_argument("--chains", type=int, default=10, metavar="N", help="chains to average; default: 10")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    add_skip_option(parser)
    add_overwrite_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.out.suffix.lower() != ".gif":
        parser.error(f"--out must end in .gif; got {arguments.out}")
    if arguments.top > 20:
        parser.error(f"--top must be at most 20; got {arguments.top}")
    check_out_option(arguments, is_animation)

    from captioner.inference.dreaming import write_animation

    images, words = collect_images([arguments.directory], arguments), " ".join(arguments.words)
    options = {"steps": arguments.steps, "count": arguments.top, "seed": arguments.seed, "chains": arguments.chains}
    images_by_step = load_run(arguments).dream(images, words, **options)
    write_animation(arguments.out, images_by_step, words)
    log.info("Wrote %d frames in %s", len(images_by_step), arguments.out)
