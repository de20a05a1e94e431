"""`captioner ground RUN TRUTH`"""

from pathlib import Path

from captioner.cli.commands.arguments import build_run_parser, load_run
from captioner.cli.commands.outputs import add_overwrite_option, check_out_option, is_grounding_file
from captioner.cli.console import print_row, print_text
from captioner.storage.json_files import write_json

_DESCRIPTION = """Score a run's boxes for phrases, and its phrases for ground-truth boxes, with blind baselines.

TRUTH is `scenes`, or a directory that holds one of:
  Sentences/, Annotations/, test.txt     Flickr30k Entities
  phrases.json, images/                  your own phrases; see docs/alignment.md
  annotations/instances_val2017.json     COCO"""


def main(argv: list[str]) -> None:
    parser = build_run_parser("ground", _DESCRIPTION, ensemble=False)
    parser.add_argument("truth", metavar="TRUTH")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: test, or val for COCO")
    parser.add_argument("--images", type=Path, metavar="DIRECTORY", help="if the images are not inside TRUTH")
    parser.add_argument("--no-captions", action="store_true", help="skip region captions, which are slower")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the scores as JSON")
    add_overwrite_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    check_out_option(arguments, is_grounding_file)

    from captioner.evaluation.grounding import score_grounding
    from captioner.grounding.sources import read_ground_truth
    from captioner.metrics.table import format_table

    captioner = load_run(arguments)
    data_config = captioner.checkpoint.settings.data
    ground_truth = read_ground_truth(arguments.truth, arguments.split, arguments.images, data_config)
    scores, intervals, context = score_grounding(captioner, ground_truth, with_captions=not arguments.no_captions)
    if arguments.out is not None:
        write_json(arguments.out, {**scores, **context, "intervals": intervals})
    print_row("{images} images, {phrases} phrases.".format(**context))
    print_row(f"Left out {context['left_out_as_trained_on']} photos that the model was trained on.")
    if "constant_phrase" in context:
        print_row(f"{context['boxes']} true boxes. The best constant phrase: {context['constant_phrase']}")
    print_text("", format_table(scores, intervals))
