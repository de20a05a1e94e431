"""An export's README.md, as the Hugging Face hub shows it."""

import html
import re
from collections.abc import Mapping
from typing import Any

import yaml

from captioner.errors import UserError
from captioner.metrics.sweep import get_finite_scores
from captioner.metrics.table import format_interval, format_number

_COMPONENT_GROUPS = ("generator", "encoder", "alignment", "describer", "boltzmann")
# Markdown's syntax, the hub's mathematics, and what makes a bare address a link.
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]|#!~${}@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.", re.IGNORECASE)


def render_model_card(model_name: str, manifest: Mapping[str, Any]) -> str:
    """Return the Markdown card for an export whose config.json is `manifest`. Every value from it is escaped."""
    config = manifest["config"]
    kinds = {group: (config.get(group) or {}).get("kind", "none") for group in _COMPONENT_GROUPS}
    if "none" in (kinds["encoder"], kinds["alignment"]):
        kinds |= {"encoder": "none", "alignment": "none"}
    kinds = {group: kind for group, kind in kinds.items() if kind != "none"}
    has_generator = "generator" in kinds
    header = {"library_name": "captioner", **({"pipeline_tag": "image-to-text"} if has_generator else {})}
    example_call = 'caption("photo.jpg")' if has_generator else 'search("photos/", "a dog in the snow")'
    components = {group: spec.get("name", spec["kind"]) for group, spec in manifest["extractor"].items()} | kinds
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_escape_text(model_name)}\n",
        _escape_text(f"Trained with captioner for {manifest['global_step']} steps, on {config['data']['kind']} data."),
        "\n```python\nfrom captioner import Captioner\n",
        f'Captioner.load("THIS_DIRECTORY_OR_REPOSITORY").{example_call}\n```\n',
        "| component | kind |\n| --- | --- |",
        *(_format_row(group, kind) for group, kind in components.items()),
        *_format_scores_and_limits(manifest),
        "A pretrained backbone or detector is downloaded on first use, under its own licence.",
    ]
    return "\n".join(lines) + "\n"


def render_vlm_card(model_name: str, manifest: Mapping[str, Any], base_model: str | None, prompt: str) -> str:
    """Return the card of a vision-language model's export. `base_model` is None if it is not a hub repository."""
    config, vlm = manifest["config"], manifest["config"]["vlm"]
    is_adapter = vlm["kind"] == "lora"
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "image-text-to-text"}
    settings = {"base model": base_model, "prompt": prompt, "resolution": vlm["resolution"], "tiles": vlm["tiles"]}
    settings |= {"base commit": vlm["revision"]} if is_adapter else {}
    lines = [
        f"---\n{yaml.safe_dump(header | ({'base_model': base_model} if base_model else {}))}---\n",
        f"# {_escape_text(model_name)}\n",
        _escape_text(
            f"Fine-tuned with captioner for {manifest['global_step']} steps, on {config['data']['kind']} data."
        ),
        "\n```python\nfrom transformers import AutoModelForImageTextToText, AutoProcessor\n",
        'processor = AutoProcessor.from_pretrained("THIS_DIRECTORY_OR_REPOSITORY")',
        'model = AutoModelForImageTextToText.from_pretrained("THIS_DIRECTORY_OR_REPOSITORY")\n```\n',
        "It is an adapter, which needs peft. " * is_adapter + "Give it the prompt that it was trained with.",
        '`captioner.Captioner.load("THIS_DIRECTORY_OR_REPOSITORY").caption("photo.jpg")` does that by itself.\n',
        "| setting | value |\n| --- | --- |",
        *(_format_row(name, value) for name, value in settings.items() if value is not None),
        *_format_scores_and_limits(manifest),
        "The base model's licence applies, and its pretraining may include the photos that it was scored on.",
    ]
    return "\n".join(lines) + "\n"


def _format_scores_and_limits(manifest: Mapping[str, Any]) -> list[str]:
    return [
        "\n## Scores\n",
        *(_format_scores(split, metrics) for split, metrics in manifest["scores"].items()),
        *([] if manifest["scores"] else ["It has not been scored.\n"]),
        "## Limits\n",
        "It knows the words and scenes of its training data, with their biases, and may name what is not there.",
    ]


def _format_scores(split: str, metrics: Mapping[str, Any]) -> str:
    """Return the summary line and the table for the metrics.json of `split`."""
    try:
        summary = f"On {metrics['data']}, {split} split: {metrics['images']} images; {metrics['split_source']}."
        intervals = {name: format_interval(bounds) for name, bounds in metrics.get("intervals", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The scores of the {split} split are malformed ({error}). Evaluate it again.") from error
    rows = [
        f"| {_escape_text(name)} | {format_number(value)} | {intervals.get(name, '')} |"
        for name, value in get_finite_scores(metrics).items()
    ]
    return "\n".join([_escape_text(summary), "", "| metric | value | 95% interval |", "| --- | --- | --- |", *rows, ""])


def _format_row(*cells: object) -> str:
    return f"| {' | '.join(map(_escape_text, cells))} |"


def _escape_text(value: object) -> str:
    """Return `value` as one line of printable text. Character references are literal in every Markdown dialect."""
    text = "".join(character for character in " ".join(str(value).split()) if character.isprintable())
    return _SPECIAL_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", html.escape(text, quote=False))
