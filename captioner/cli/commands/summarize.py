"""`captioner summarize`: the mean and spread of scores over a sweep of seeds."""

from pathlib import Path

from captioner.cli.commands.arguments import add_trust_option
from captioner.cli.console import ArgumentParser, print_json, print_row, print_text
from captioner.data.corpus import SPLITS
from captioner.metrics.sweep import METRICS, PROTOCOL_KEYS, Spread, compute_spreads, read_results
from captioner.metrics.table import format_number, format_rows


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="captioner summarize",
        description="Print each score's mean, sample standard deviation, minimum and maximum over evaluated runs.",
    )
    parser.add_argument(
        "paths",
        metavar="PATH",
        type=Path,
        nargs="+",
        help="a metrics.json, its directory, a run, or a directory of runs",
    )
    parser.add_argument("--split", choices=SPLITS, default="test", help="which evaluation of a run (default: test)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    add_trust_option(parser)
    arguments = parser.parse_intermixed_args(argv)

    results = read_results([path.expanduser() for path in arguments.paths], arguments.split)

    from captioner.evaluation.result_files.staleness import require_same_data, require_up_to_date

    directories = [path.parent for path in results if path.name == METRICS]
    for directory in directories:
        require_up_to_date(directory, arguments.trust_code)
    require_same_data(directories)
    summary = compute_spreads(list(results.values()))
    first = next(iter(results.values()))
    protocol = {key: first[key] for key in PROTOCOL_KEYS if key in first}

    if arguments.json:
        scores = {name: spread._asdict() for name, spread in summary.items()}
        print_json(scores | protocol | {"files": list(map(str, results))})
    else:
        rows = [["metric", *Spread._fields]]
        for name, spread in summary.items():
            rows.append([name, *("-" if value is None else format_number(value) for value in spread)])
        print_text(format_rows(rows), "")
        for name, value in protocol.items():
            print_row(f"{name}: {value}")
