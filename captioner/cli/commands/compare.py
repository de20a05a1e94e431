"""`captioner compare`: whether two sets of captions for the same images differ by more than chance."""

import argparse
import sys
from pathlib import Path

from captioner.cli.commands.arguments import add_trust_option
from captioner.cli.console import ArgumentParser, print_json, print_row, print_text
from captioner.errors import UserError
from captioner.evaluation.result_files.recognition import is_result_file
from captioner.metrics.coco_files import (
    PREDICTIONS,
    REFERENCES,
    read_paired_predictions,
    read_predictions_and_references,
)
from captioner.metrics.resampling import RESAMPLES
from captioner.metrics.scorer import CaptionScorer
from captioner.metrics.table import format_interval, format_number, format_rows


def main(argv: list[str]) -> None:
    arguments = _build_parser().parse_intermixed_args(argv)
    path_a, path_b = _find_predictions_file(arguments.a), _find_predictions_file(arguments.b)
    references_path = arguments.references.expanduser() if arguments.references else _find_references_file(path_a)
    captions_a, captions_b, references = read_paired_predictions(path_a, path_b, references_path)
    if arguments.references is None:
        _check_evaluations([path_a, path_b], references, arguments.trust_code)
    scorer = CaptionScorer(references)
    differences = scorer.compare(captions_a, captions_b, arguments.resamples, arguments.seed)
    metadata = {
        "a": str(path_a),
        "b": str(path_b),
        "references": str(references_path),
        "images": len(captions_a),
        "resamples": arguments.resamples,
        "seed": arguments.seed,
        "signature": scorer.signature,
    }

    for note in scorer.notes:
        print(f"Note: {note}", file=sys.stderr)
    if arguments.json:
        print_json({name: result._asdict() for name, result in differences.items()} | metadata)
    else:
        rows = [["metric", "a", "b", "b - a", "95% interval", "p"]]
        for name, result in differences.items():
            scores = map(format_number, (result.a, result.b, result.difference))
            rows.append([name, *scores, format_interval(result.interval), f"{result.p_value:.2g}"])
        print_text(format_rows(rows), "")
        for name, value in metadata.items():
            print_row(f"{name}: {value}")


def _build_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="captioner compare",
        description="For each metric, print B - A with its paired bootstrap interval and a randomisation p-value.",
    )
    parser.add_argument("a", metavar="A", type=Path, help=f"COCO results, or a directory that holds {PREDICTIONS}")
    parser.add_argument("b", metavar="B", type=Path, help="the same, for the same images")
    parser.add_argument(
        "references",
        metavar="REFERENCES",
        type=Path,
        nargs="?",
        help=f"COCO caption annotations (default: {REFERENCES} beside A)",
    )
    parser.add_argument("--resamples", type=int, default=RESAMPLES, help="resamples per test (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the resampling (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    add_trust_option(parser)
    return parser


def _check_evaluations(paths: list[Path], references: dict[int | str, list[str]], trust_code: bool) -> None:
    """Raise UserError if a predictions file in `paths` is of an out-of-date evaluation, or of other `references`."""
    for path in paths:
        references_path = path.with_name(REFERENCES)
        if path.name != PREDICTIONS or not is_result_file(references_path):
            continue
        from captioner.evaluation.result_files.staleness import require_up_to_date

        require_up_to_date(path.parent, trust_code)
        if read_predictions_and_references(path, references_path)[1] != references:
            raise UserError(
                f"{paths[0].parent} and {path.parent} were evaluated against different references. "
                "Evaluate both on the same data, or pass REFERENCES after A and B."
            )


def _find_predictions_file(argument: Path) -> Path:
    path = argument.expanduser()
    file = path / PREDICTIONS if path.is_dir() else path
    if not file.exists():
        raise UserError(
            f"There is no {file}. Pass a COCO results file, "
            "or a directory that `captioner evaluate` wrote, such as RUN/evaluation/test."
        )
    return file


def _find_references_file(predictions: Path) -> Path:
    file = predictions.with_name(REFERENCES)
    if not file.exists():
        raise UserError(f"There is no {REFERENCES} beside {predictions}. Pass COCO caption annotations after A and B.")
    return file
