"""Any data set in the format of Karpathy and Fei-Fei (2015)."""

from collections import defaultdict
from pathlib import Path

from captioner.data.corpus import Corpus, Example
from captioner.data.duplicates import aliases
from captioner.data.readers.karpathy_file import KarpathyImage, read_karpathy_file
from captioner.data.readers.layout import FLICKR8K_IMAGES, FLICKR30K_IMAGES, find_path, make_absolute
from captioner.data.readers.records import build_sorted_corpus
from captioner.errors import UserError, format_list
from captioner.registry import register

_IMAGE_DIRECTORIES = ("", "images", *FLICKR8K_IMAGES, *FLICKR30K_IMAGES)


@register("data", "karpathy")
class KarpathyReader:
    """Reads the raw sentences of a `dataset*.json`, with `restval` as part of train.

    `root` is that file or its directory. `file` selects the file, and `images` is the image directory or the root of
    the images' data set. By default, both are searched for under `root`.
    """

    def __init__(self, root: str | Path, file: str | Path | None = None, images: str | Path | None = None) -> None:
        self.root = make_absolute(root)
        self.file = None if file is None else make_absolute(file)
        self.image_root = None if images is None else make_absolute(images)
        if self.root.is_file():
            self.root, self.file = self.root.parent, self.file or self.root

    def read(self) -> Corpus:
        file = read_karpathy_file(self.file or self._require_dataset_file())
        images_by_subdirectory = defaultdict(list)
        for image in file.images:
            images_by_subdirectory[image.subdirectory].append(image)
        get_aliases = aliases.from_flickr30k_name if file.dataset == "flickr30k" else aliases.from_file_name
        examples = []
        for images in images_by_subdirectory.values():
            directory = self._require_image_directory(images, file.dataset)
            examples += [
                Example(image.id, directory / image.name, image.captions, image.split, get_aliases(image.name))
                for image in images
            ]
        return build_sorted_corpus(file.dataset, file.split_source, examples)

    def _require_dataset_file(self) -> Path:
        directory = find_path(self.root, ["caption_datasets"]) or self.root
        files = sorted(self.root.glob("dataset*.json")) or sorted(directory.glob("dataset*.json"))
        if not files:
            raise UserError(
                f"There is no dataset*.json in {self.root}. Unpack caption_datasets.zip there, or set data.file=FILE."
            )
        if len(files) > 1:
            choices = format_list([f"data.file={file}" for file in files])
            raise UserError(f"{self.root} holds several of Karpathy's files. Set one of:\n{choices}")
        return files[0]

    def _require_image_directory(self, images: list[KarpathyImage], dataset: str) -> Path:
        image_root = self.image_root or self.root
        if directory := _find_image_directory(images, image_root):
            return directory
        sibling = self.root.parent / dataset
        hint = (
            f"They are in {sibling}: set data.images={sibling}"
            if _find_image_directory(images, sibling)
            else "Set data.images=DIRECTORY, the image directory or the root of the images' data set"
        )
        first_path = Path(images[0].subdirectory, images[0].name)
        raise UserError(f"Cannot find the images of {dataset}, such as {first_path}, in {image_root}. {hint}")


def _find_image_directory(images: list[KarpathyImage], root: Path) -> Path | None:
    """Return the first conventional directory under `root` that holds any of `images`, which share a `subdirectory`.

    Missing images are reported later, by validation.
    """
    subdirectory = images[0].subdirectory
    candidates = [
        root / subdirectory / subdirectory,
        *(root / directory / subdirectory for directory in _IMAGE_DIRECTORIES),
        root,
    ]
    for directory in dict.fromkeys(candidates):
        if directory.is_dir() and any((directory / image.name).is_file() for image in images):
            return directory
    return None
