"""`captioner caption RUN IMAGE_OR_DIRECTORY... [--json]`"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from captioner.cli.commands.arguments import (
    DECODING_HELP,
    add_images_argument,
    add_prompt_option,
    add_skip_option,
    build_run_parser,
    collect_images,
    load_run,
)
from captioner.cli.commands.phrases import add_picture_option, check_picture_option, print_phrases
from captioner.cli.console import print_json, print_row

if TYPE_CHECKING:
    from captioner.decoding.decoder import Candidate
    from captioner.inference.uncertainty import Uncertainty

_UNUSED_DATA = {"kind": "scenes"}  # an export's own section lacks its paths, so it would not compose


def main(argv: list[str]) -> None:
    parser = _build_parser()
    arguments = parser.parse_intermixed_args(argv)
    overrides = [text for text in arguments.images if re.match(r"(decode|rerank)(\.\w+)?=", text)]
    if len(overrides) == len(arguments.images):
        parser.error("pass at least one image or directory")
    if arguments.out and not arguments.regions:
        parser.error("--out draws boxes, and needs --regions")

    images = collect_images((Path(text) for text in arguments.images if text not in overrides), arguments)
    if arguments.regions:
        if len(images) > 1 or overrides or arguments.ensemble or arguments.n_best or arguments.prompt:
            parser.error("--regions takes one run and one image, and no decoding options")
        check_picture_option(images[0], arguments)
        print_phrases(load_run(arguments).caption_regions(images[0], arguments.boxes), images[0], arguments)
        return
    results = zip(images, _generate_candidates(images, overrides, arguments), strict=True)
    if arguments.json:
        print_json([_build_record(image, *result, bool(arguments.n_best)) for image, result in results])
        return
    for image, result in results:
        _print_result(image, *result, bool(arguments.n_best))


def _build_parser() -> argparse.ArgumentParser:
    parser = build_run_parser("caption", f"Caption images.\n\noverrides, among the images:\n{DECODING_HELP}")
    add_images_argument(parser, str)  # a Path would normalize the overrides among them
    parser.add_argument("--json", action="store_true", help='print a list of {"image", "caption"}')
    parser.add_argument("--n-best", type=int, metavar="N", help="print N captions per image, with log-probabilities")
    parser.add_argument(
        "--uncertainty", action="store_true", help="print each word's uncertainty; the default for posterior samples"
    )
    parser.add_argument("--regions", action="store_true", help='a {"phrase", "box", "score"} for each salient box')
    parser.add_argument("--boxes", type=int, default=5, metavar="N", help="with --regions, at most N; default: 5")
    add_prompt_option(parser)
    add_picture_option(parser)
    add_skip_option(parser)
    return parser


def _generate_candidates(
    images: Sequence[Path], overrides: Sequence[str], arguments: argparse.Namespace
) -> Sequence[tuple[list["Candidate"], "Uncertainty | None"]]:
    """Return each image's candidates, and the best one's uncertainty if it is requested or the run has snapshots."""
    captioner = load_run(arguments)
    options: dict[str, Any] = {"prompt": arguments.prompt}
    if overrides:
        from captioner.config.composition import compose

        config = compose("evaluate", overrides, captioner.checkpoint.config | {"data": _UNUSED_DATA})
        options |= {"rerank": config.rerank.to_dict(), **config.decode.to_dict()}
    count = 1 if arguments.n_best is None else arguments.n_best
    if arguments.uncertainty or captioner.checkpoint.snapshots:
        return captioner.caption_with_uncertainty(images, count, **options)
    return [(candidates, None) for candidates in captioner.n_best(images, count, **options)]


def _build_record(
    image: Path, candidates: Sequence["Candidate"], uncertainty: "Uncertainty | None", with_n_best: bool
) -> dict[str, Any]:
    record: dict[str, Any] = {"image": str(image), "caption": candidates[0].caption}
    if with_n_best:
        record["n_best"] = [candidate._asdict() for candidate in candidates]
    if uncertainty:
        record["uncertainty"] = uncertainty
    return record


def _print_result(
    image: Path, candidates: Sequence["Candidate"], uncertainty: "Uncertainty | None", with_n_best: bool
) -> None:
    for caption, log_probability, _ in candidates:
        print_row(image, caption, *([f"{log_probability:.3f}"] if with_n_best else []))
    if uncertainty:
        words = " ".join("{word} {data:.2f}+{model:.2f}".format(**word) for word in uncertainty["words"])
        print_row("  uncertainty in nats, data {data:.2f} + model {model:.2f}: ".format(**uncertainty) + words)
