"""A vision-language model's export: the files of transformers or peft, with captioner's own in a subdirectory."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captioner.checkpoints.export.files import CONFIG, MODEL_CARD, NESTED_DIRECTORY, PARENT_MODEL, write_export
from captioner.checkpoints.export.model_card import render_vlm_card
from captioner.checkpoints.export.output_directory import reserve_output_directory
from captioner.config.vlm_schema import VlmConfig
from captioner.storage.files import write_text
from captioner.storage.json_files import read_json
from captioner.vision.vlm_extractor import get_tuning_options, load_processor
from captioner.vlm.export import export_model
from captioner.vlm.source import resolve_source

_STAGING_DIRECTORY = ".incomplete-export-files"
_GENERATOR_PREFIX = "generator."


def write_vlm_export(
    directory: Path, content: Mapping[str, Any], scores: Mapping[str, Any], vlm: VlmConfig, merge: bool
) -> None:
    """Write the plain checkpoint `content`, whose section `vlm` is given, and its `scores` to `directory`.

    The weights are merged into the base model's with `merge`, after full fine-tuning, and if the base model is a local
    directory, which an adapter's users would lack. Otherwise they are a peft adapter.
    """
    is_local = Path(vlm.name).is_absolute()
    merge = merge or vlm.kind == "full" or is_local
    weights = {
        name.removeprefix(_GENERATOR_PREFIX): weight
        for name, weight in content["state_dict"].items()
        if name.startswith(_GENERATOR_PREFIX)
    }
    processor, staging = load_processor(vlm), directory / _STAGING_DIRECTORY
    shutil.rmtree(staging, ignore_errors=True)  # of a killed export
    staging.mkdir(parents=True)
    try:
        export_model(processor, get_tuning_options(vlm), weights, staging, merge)
        if merge:
            revision = resolve_source(str(staging)).revision
            merged_vlm = vlm.replace(kind="none", name=PARENT_MODEL, revision=revision, train_vision=False)
            content = {
                **content,
                "config": content["config"] | {"vlm": merged_vlm.to_dict()},
                "extractor": content["extractor"]
                | {"backbone": content["extractor"]["backbone"] | {"revision": revision}},
                "state_dict": {"mean_features": content["state_dict"]["mean_features"]},
            }
        write_export(staging / NESTED_DIRECTORY, content, scores)
        (staging / NESTED_DIRECTORY / MODEL_CARD).unlink()
        manifest = read_json(staging / NESTED_DIRECTORY / CONFIG)
        prompt = processor.default_prompt if vlm.prompt is None else vlm.prompt
        card = render_vlm_card(directory.absolute().name, manifest, None if is_local else vlm.name, prompt)
        write_text(staging / MODEL_CARD, card)
        _move_files(staging, directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_files(source: Path, destination: Path) -> None:
    """Move the files under `source` to `destination`. The configs go last, so that a partial export does not load."""
    paths = sorted((path for path in source.rglob("*") if path.is_file()), key=lambda path: path.name.endswith(CONFIG))
    names = [path.relative_to(source).as_posix() for path in paths]
    with reserve_output_directory(destination, names):
        for name in names:
            (destination / name).parent.mkdir(exist_ok=True)
            (source / name).rename(destination / name)
