"""`captioner report RUN... [--out FILE]`"""

import argparse
import logging
from pathlib import Path

from captioner.cli.commands.arguments import add_trust_option
from captioner.cli.commands.outputs import add_overwrite_option, check_out_option, is_report
from captioner.cli.console import ArgumentParser
from captioner.errors import UserError
from captioner.storage.files import write_text

_DESCRIPTION = """Write one self-contained HTML page: scores, curves, differences between runs, and a gallery.

It shows the test split if every run has been evaluated on it. Otherwise it shows the validation split, and evaluates
the runs that have not been."""

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="captioner report", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    parser.add_argument("--split", choices=("train", "val", "test"))
    add_trust_option(parser)
    add_overwrite_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html or .htm; got {arguments.out}.")
    check_out_option(arguments, is_report)

    from captioner.cli.commands.evaluate import evaluate_with_defaults
    from captioner.evaluation.results import RunResults
    from captioner.inference.captioner import Captioner
    from captioner.report.content import ReportedRun, build_content
    from captioner.report.page import render_page

    captioners = [Captioner.load(run, trust_code=arguments.trust_code) for run in arguments.runs]
    results_by_run = [
        RunResults(run, captioner.checkpoint, arguments.trust_code)
        for run, captioner in zip(arguments.runs, captioners, strict=True)
    ]
    split = arguments.split or ("test" if all(results.get_metrics("test") for results in results_by_run) else "val")
    if split == "val" and not arguments.split:
        log.info("Showing the validation split, as not every run has up-to-date test scores.")
    reported_runs = []
    for run, captioner, results in zip(arguments.runs, captioners, results_by_run, strict=True):
        if results.get_metrics(split) is None and not results.is_export:
            evaluate_with_defaults(run, split, arguments.trust_code)
        evaluation_directory = results.get_directory(split) if results.read_local_metrics(split) else None
        run_directory, metrics = results.checkpoint_path.parent, results.get_metrics(split)
        reported_runs.append(ReportedRun(str(run), captioner, run_directory, metrics, evaluation_directory))
    write_text(arguments.out, render_page(build_content(reported_runs)))
    log.info("Wrote %s", arguments.out)
