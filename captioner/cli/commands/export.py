"""`captioner export RUN DIRECTORY`"""

import logging
from pathlib import Path

from captioner.cli.commands.arguments import build_run_parser
from captioner.errors import UserError

_DESCRIPTION = """Write a model to share: safetensors weights, a JSON config, and a model card with its scores.

The scores are from `captioner evaluate`, or else from a new evaluation on the validation split.
A vision-language model is written so that transformers loads it without captioner."""

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = build_run_parser("export", _DESCRIPTION, ensemble=False)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="a new or empty directory")
    parser.add_argument("--merge", action="store_true", help="for a LoRA run: write whole weights, and not an adapter")
    arguments = parser.parse_intermixed_args(argv)
    output_directory = arguments.directory.expanduser()

    from captioner.checkpoints.checkpoint import Checkpoint
    from captioner.checkpoints.export.files import EXPORT_FILES, write_export
    from captioner.checkpoints.export.output_directory import check_output_directory
    from captioner.checkpoints.export.vlm_files import write_vlm_export
    from captioner.cli.commands.evaluate import evaluate_with_defaults
    from captioner.evaluation.results import RunResults

    check_output_directory(output_directory, EXPORT_FILES)
    checkpoint = Checkpoint.load(arguments.run)
    vlm = checkpoint.settings.vlm
    if arguments.merge and vlm is None:
        raise UserError(f"--merge needs a run of experiment=vlm; got {arguments.run}.")
    if vlm is not None and vlm.kind == "none":
        raise UserError(f"{arguments.run} is already in the format of transformers. Copy its directory instead.")
    results = RunResults(arguments.run, checkpoint, arguments.trust_code)
    if not (results.is_export or results.get_metrics("val") or results.get_metrics("test")):
        evaluate_with_defaults(arguments.run, "val", arguments.trust_code)
    scores = {split: metrics for split in ("test", "val") if (metrics := results.get_metrics(split))}
    if vlm is None:
        write_export(output_directory, checkpoint.to_plain(), scores)
    else:
        write_vlm_export(output_directory, checkpoint.to_plain(), scores, vlm, arguments.merge)
    log.info("Wrote %s", output_directory)
