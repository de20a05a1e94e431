"""`captioner score`: a COCO results file against COCO caption annotations."""

import logging
from pathlib import Path

from captioner.cli.console import ArgumentParser, print_json, print_row, print_text
from captioner.metrics.coco_files import read_scoring_input
from captioner.metrics.language import compute_language_scores
from captioner.metrics.meteor import compute_meteor
from captioner.metrics.scorer import CaptionScorer
from captioner.metrics.table import format_table

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="captioner score",
        description="Score captions with BLEU, ROUGE-L and CIDEr-D, as coco-caption does. Only predicted images count.",
    )
    parser.add_argument(
        "predictions", metavar="PREDICTIONS", type=Path, help='COCO results: a JSON list of {"image_id", "caption"}'
    )
    parser.add_argument(
        "references", metavar="REFERENCES", type=Path, help="COCO caption annotations, such as captions_val2017.json"
    )
    parser.add_argument("--intervals", action="store_true", help="add 95%% bootstrap intervals over the images")
    parser.add_argument("--meteor", action="store_true", help="add METEOR 1.5, which needs Java and captioner[meteor]")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    arguments = parser.parse_args(argv)

    predictions, references, unpredicted_count, flagged_count = read_scoring_input(
        arguments.predictions.expanduser(), arguments.references.expanduser()
    )
    scorer = CaptionScorer(references)
    scores = {"METEOR": compute_meteor(predictions, references)} if arguments.meteor else {}
    scores = scorer.score(predictions) | scores
    scores |= compute_language_scores(list(predictions.values()), [references[image] for image in predictions])
    scores["images"] = len(predictions)
    intervals = scorer.intervals(predictions) if arguments.intervals else None
    metadata = {"signature": scorer.signature, "split_source": f"the predicted images of {arguments.references}"}

    counts = {"images_without_prediction": unpredicted_count, "images_with_only_flagged_references": flagged_count}
    omissions = []
    if unpredicted_count:
        total = unpredicted_count + len(predictions)
        omissions.append(f"Not scored: {unpredicted_count:,} of {total:,} referenced images have no prediction.")
    if flagged_count:
        omissions.append(f"Not scored: {flagged_count:,} of the predicted images, whose references are all flagged.")

    for note in scorer.notes:
        log.info("Note: %s", note)
    if arguments.json:
        for omission in omissions:
            log.info("%s", omission)
        print_json(scores | counts | ({"intervals": intervals} if intervals else {}) | metadata)
    else:
        print_text(format_table(scores, intervals), "", *omissions)
        for name, text in metadata.items():
            print_row(f"{name}: {text}")
