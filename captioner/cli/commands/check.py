"""`captioner check [OVERRIDE...] [--json]`"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

from captioner.cli.console import ArgumentParser, print_json, print_row
from captioner.errors import UserError

_DESCRIPTION = """Validate a data set before training. Pass the same overrides as to `captioner train`:

  captioner check data=table data.file=captions.csv data.root=photos

It opens every image, and exits 0 unless files are bad or unreadable."""


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="captioner check", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="OVERRIDE")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument("--config-dir", "-cd", metavar="DIRECTORY", help="an additional directory of config groups")
    arguments = parser.parse_intermixed_args(argv)

    from captioner.config.composition import compose
    from captioner.data.reading import read_with_faults
    from captioner.data.summary import summarize_corpus
    from captioner.training.initialization.vocabulary import survey_vocabulary

    config = compose("train", arguments.overrides, config_dir=arguments.config_dir)
    corpus, faults = read_with_faults(config.data.replace(verify=True), trust_code=True)
    report = summarize_corpus(corpus, faults, partial(survey_vocabulary, config))

    from captioner.vision.footprint import estimate_bytes_per_image

    # The number of tokens that a vision-language model gives an image depends on the image.
    bytes_per_image = None if config.vlm else estimate_bytes_per_image(config.regions, config.backbone)
    report["store_bytes"] = None if bytes_per_image is None else bytes_per_image * report["distinct_files"]
    if arguments.json:
        print_json(report)
    else:
        for line in _format_report(report):
            print_row(line)
    if faults:
        hint = "Training skips them." if config.data.get_option("skip_bad") else "Fix them, or set data.skip_bad=true."
        raise UserError(f"{len(faults)} of the {report['images']} images cannot be used. {hint}")


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    yield "{data}: {images:,} images, {captions:,} captions (split: {split_source})".format(**report)
    yield ""
    vocabulary = report["vocabulary"] or {"words": 0, "coverage": {}}
    yield f"{'split':8}{'images':>10}{'captions':>10}{'words known':>14}"
    for name, split in report["splits"].items():
        coverage = f"{vocabulary['coverage'][name]:.1%}" if name in vocabulary["coverage"] else "-"
        yield f"{name:8}{split['images']:10,}{split['captions']:10,}{coverage:>14}"
    yield ""
    yield f"Vocabulary: {vocabulary['words']:,} words"
    if report["lengths"]:
        yield "Words per caption: {min} to {max}, median {median}, 95% within {p95}".format(**report["lengths"])
    size = report["store_bytes"]
    yield f"Feature store: {'not known before extraction' if size is None else f'{size / 1e6:,.1f} MB'}"
    groups = report["identical_across_splits"]
    remark = " (copies of training images are not scored)" if groups else ""
    yield f"Distinct images: {report['distinct_images']:,} (resized and re-encoded copies count once)"
    yield f"Identical images in different splits: {len(groups)}{remark}"
    for group in groups:
        yield "  " + " = ".join("{path} ({split})".format(**copy) for copy in group)
    yield f"Bad files: {len(report['bad_files'])}"
    yield from ("  {path}: {reason}".format(**fault) for fault in report["bad_files"])
    yield from (f"Note: {note}" for note in report["notes"])
