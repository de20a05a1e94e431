"""`captioner search RUN DIRECTORY QUERY`"""

from pathlib import Path

from captioner.cli.commands.arguments import add_skip_option, build_run_parser, collect_images, load_run
from captioner.cli.commands.matches import add_match_options, print_matches
from captioner.storage.files import read_text

_DESCRIPTION = """Find the best images for a sentence, or the best sentences for an image.

  captioner search RUN photos/ "a dog in the snow"
  captioner search RUN sentences.txt photo.jpg         one sentence per line

A directory's features are kept in the feature store, so only its first search is slow."""


def main(argv: list[str]) -> None:
    parser = build_run_parser("search", _DESCRIPTION, ensemble=False)
    parser.add_argument(
        "source", type=Path, metavar="DIRECTORY", help="a directory of images, or a text file of sentences"
    )
    parser.add_argument("query", nargs="+", metavar="QUERY", help="a sentence, or an image")
    parser.add_argument("--by", choices=("alignment", "machine", "perplexity"), help="default: the first that RUN has")
    add_match_options(parser, '{"image", "score"} or {"sentence", "score"}')
    add_skip_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    source, query, options = arguments.source, " ".join(arguments.query), (arguments.top, arguments.by)
    if source.is_dir():
        images = collect_images([source], arguments)
        print_matches("image", load_run(arguments).search(images, query, *options), arguments)
    elif source.is_file() and Path(query).suffix:
        sentences = list(dict.fromkeys(filter(None, map(str.strip, read_text(source).split("\n")))))
        print_matches("sentence", load_run(arguments).search_sentences(query, sentences, *options), arguments)
    else:
        parser.error(
            f"pass a directory and a sentence, or a text file and an image; got {source}, which is not a directory"
        )
