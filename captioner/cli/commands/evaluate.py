"""`captioner evaluate RUN [OVERRIDE...]`"""

import logging
from pathlib import Path

from captioner.cli.commands.arguments import DECODING_HELP, add_prompt_option, build_run_parser
from captioner.cli.commands.jobs import handle_interruptions
from captioner.cli.console import print_row, print_text
from captioner.evaluation.api import evaluate_run
from captioner.metrics.sweep import get_scores
from captioner.metrics.table import format_table

_DESCRIPTION = f"""Score a run. Writes predictions.json, references.json and metrics.json, and prints a table.
For an ensemble, or a run with snapshots, uncertainty.json has each word's uncertainty.

overrides:
  split=test                 train, val or test; server for COCO's uncaptioned images
  out=DIRECTORY              default: a directory under RUN/evaluation
  overwrite=true             replace files there even if captioner did not write them
  data=coco data.root=PATH   another data set; data.root alone if the run's own data has moved
{DECODING_HELP}
  rank_by=perplexity         rank images and sentences with the generator; slow, as each pair costs a pass
  limit=200                  only the split's first images
  prompt=TEXT                the prompt of a vision-language model; --prompt TEXT is the same
  meteor=true                add METEOR 1.5, which needs Java and the `meteor` extra
  trainer.devices=2          divide the work between processes"""

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = build_run_parser("evaluate", _DESCRIPTION)
    parser.add_argument("overrides", nargs="*", default=[], metavar="OVERRIDE")
    add_prompt_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.prompt is not None:
        from captioner.config.overrides import format_text_override

        arguments.overrides.append(format_text_override("prompt", arguments.prompt))
    with handle_interruptions():
        metrics = evaluate_run(
            arguments.run, arguments.overrides, arguments.trust_code, arguments.ensemble, arguments.regions_file
        )
    if metrics.get("split") not in (None, "server"):  # Only rank 0 has metrics.
        print_row("{data} {split}: {images} images (split: {split_source})".format(**metrics))
        print_row(f"Left out {metrics['left_out_as_trained_on']} photos that the model was trained on.")
        print_text("", format_table(get_scores(metrics), metrics.get("intervals")))


def evaluate_with_defaults(run: Path, split: str, trust_code: bool) -> None:
    """Evaluate `run` on `split` with its own settings, for a command that needs its scores."""
    log.info("Evaluating %s on the %s split.", run, split)
    main([*["--trust-code"] * trust_code, "--", str(run), f"split={split}"])
