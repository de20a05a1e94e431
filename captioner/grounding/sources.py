"""Format detection for grounding annotations."""

from pathlib import Path

from captioner.data.readers.layout import make_absolute
from captioner.data.scenes import Scenes
from captioner.errors import UserError, format_list
from captioner.grounding.entities import read_entities
from captioner.grounding.ground_truth import GroundTruthImage, read_phrase_file, read_scenes
from captioner.grounding.instances import read_instances
from captioner.registry import ComponentSpec, as_dict

_SCENE_OPTIONS = ("train", "val", "test", "size", "seed")


def read_ground_truth(
    source: str, split: str | None, image_directory: Path | None, data_config: ComponentSpec
) -> list[GroundTruthImage]:
    """Return the images of `source`, a directory or "scenes", that have annotated phrases.

    `split` and `image_directory` default to those of the detected format. `data_config` is a run's `data` section: if
    the run was trained on scenes, "scenes" are generated with the same options.
    """
    root = make_absolute(source)
    if source == "scenes":
        images = read_scenes(_build_scenes(data_config), split or "test")
    elif (root / "phrases.json").is_file():
        images = read_phrase_file(root / "phrases.json", image_directory or root / "images")
    elif (root / "Sentences").is_dir():
        images = read_entities(root, image_directory or root / "flickr30k-images", split or "test")
    elif (root / "annotations").is_dir():
        images = read_instances(root, image_directory, split or "val")
    else:
        raise UserError(
            f"{root} has no phrases.json, Sentences or annotations. `captioner ground --help` lists the layouts."
        )
    images = [image for image in images if image.phrases]
    if not images:
        raise UserError(f"No phrase of {source} has a box. Check the annotation files and --split.")
    if missing_paths := [image.path for image in images if not image.path.is_file()]:
        raise UserError(
            f"{len(missing_paths)} images are missing:\n{format_list(missing_paths)}\n"
            "Pass their directory with --images."
        )
    return images


def _build_scenes(data_config: ComponentSpec) -> Scenes:
    options = as_dict(data_config)
    if options["kind"] != "scenes":
        return Scenes()
    return Scenes(**{key: options[key] for key in _SCENE_OPTIONS if key in options})
