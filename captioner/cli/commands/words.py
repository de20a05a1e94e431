"""`captioner words RUN WORD`"""

from captioner.cli.commands.arguments import build_run_parser, load_run
from captioner.cli.commands.matches import add_match_options, print_matches


def main(argv: list[str]) -> None:
    parser = build_run_parser(
        "words", "List a word's nearest neighbours, by cosine, in a run's embedding.", ensemble=False
    )
    parser.add_argument("word", metavar="WORD")
    add_match_options(parser, '{"word", "score"}')
    arguments = parser.parse_intermixed_args(argv)
    print_matches("word", load_run(arguments).nearest_words(arguments.word, arguments.top), arguments)
