"""`captioner tag RUN IMAGE_OR_DIRECTORY... [--json]`"""

from captioner.cli.commands.arguments import (
    add_images_argument,
    add_skip_option,
    build_run_parser,
    collect_images,
    load_run,
)
from captioner.cli.console import print_json, print_row


def main(argv: list[str]) -> None:
    parser = build_run_parser(
        "tag", "Print images' most probable content words, with a Boltzmann machine.", ensemble=False
    )
    add_images_argument(parser)
    parser.add_argument("--top", type=int, default=10, metavar="N", help="words per image; default: 10")
    parser.add_argument("--json", action="store_true", help='print a list of {"image", "words": {word: probability}}')
    add_skip_option(parser)
    arguments = parser.parse_intermixed_args(argv)

    images, captioner = collect_images(arguments.images, arguments), load_run(arguments)
    results = zip(images, captioner.tag(images, arguments.top), strict=True)
    if arguments.json:
        print_json([{"image": str(image), "words": words} for image, words in results])
        return
    for image, words in results:
        formatted_words = ", ".join(f"{word} {probability:.3f}" for word, probability in words.items())
        print_row(image, formatted_words)
