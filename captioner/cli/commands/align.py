"""`captioner align RUN IMAGE SENTENCE [--json] [--out PICTURE]`"""

from pathlib import Path

from captioner.cli.commands.arguments import build_run_parser, load_run
from captioner.cli.commands.phrases import add_picture_option, check_picture_option, print_phrases


def main(argv: list[str]) -> None:
    parser = build_run_parser(
        "align", "Split a sentence into phrases, and print each one's box and score.", ensemble=False
    )
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("sentence", nargs="+", metavar="SENTENCE")
    parser.add_argument("--beta", type=float, help="higher gives longer phrases; default: alignment.phrase_beta")
    parser.add_argument(
        "--json", action="store_true", help='print a list of {"start", "end", "phrase", "box", "score"}'
    )
    add_picture_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    check_picture_option(arguments.image, arguments)
    phrases = load_run(arguments).align(arguments.image, " ".join(arguments.sentence), arguments.beta)
    print_phrases(phrases, arguments.image, arguments)
