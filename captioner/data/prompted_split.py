"""Batches for a vision-language model: each image's features or pixels, with its prompt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, override

from captioner.config.vlm_schema import PROMPT_PLACEHOLDER
from captioner.data.batching import EncodedSplit, FeatureSource
from captioner.data.image_split import Split
from captioner.runtime.distributed import DistributedContext
from captioner.text.vocabulary import Vocabulary
from captioner.vision.augmentation import Augmentation
from captioner.vision.extraction import extract_to_store
from captioner.vision.extractor import Extractor
from captioner.vision.images import SKIP_BAD_HINT, build_bad_images_error, find_image_errors
from captioner.vision.vlm_extractor import VlmExtractor
from captioner.vision.vlm_store import attach_prompts, collate_without_prompts


class PixelSource:
    """A `FeatureSource` that decodes `files`, which are paths by digest, at each look-up."""

    def __init__(self, extractor: VlmExtractor, files: Mapping[str, Path]) -> None:
        self.extractor, self.files, self.widths = extractor, files, extractor.widths

    def read_regions(self, digests: Sequence[str]) -> Any:
        """Return the `VlmInputs` of the images with `digests`, without prompts."""
        return collate_without_prompts([self.extractor.load_pixels(self.files[digest]) for digest in digests])


class PromptedSplit(EncodedSplit):
    """An `EncodedSplit` whose regions are `VlmInputs`.

    `prompt` replaces the prompt of each example, for which a placeholder in it stands.
    """

    def __init__(
        self, split: Split, vocabulary: Vocabulary, store: FeatureSource, extractor: VlmExtractor, prompt: str | None
    ) -> None:
        super().__init__(split, vocabulary, store)
        texts = [example.prompt for example in split.examples]
        if prompt is not None:
            texts = [prompt.replace(PROMPT_PLACEHOLDER, text or "") for text in texts]
        self.extractor, self.prompts = extractor, extractor.encode_prompts(texts)

    @override
    def read_regions(self, image_indices: Sequence[int]) -> Any:
        return attach_prompts(super().read_regions(image_indices), [self.prompts[index] for index in image_indices])

    def read_augmented_regions(self, image_indices: Sequence[int], augmentation: Augmentation, batch_index: int) -> Any:
        """Return the pixels of the images at `image_indices`, transformed as in the run's batch `batch_index`."""
        images = [
            self.extractor.load_pixels(
                self.split.examples[index].path, augmentation.sample_transform(batch_index, index).apply_to_image
            )
            for index in image_indices
        ]
        return attach_prompts(collate_without_prompts(images), [self.prompts[index] for index in image_indices])


def open_feature_source(extractor: Extractor, files: Mapping[str, Path], distributed: DistributedContext) -> Any:
    """Return the filled store of `extractor` for `files`, or their `PixelSource` if the model reads pixels.

    Either way, an image that fails to decode raises `UserError` now, and not in the middle of a run.
    """
    if not isinstance(extractor, VlmExtractor) or extractor.reads_features:
        return extract_to_store(extractor, files, distributed)
    paths = list(files.values())[distributed.rank :: distributed.world_size]
    with distributed.synchronize_errors():
        if any(find_image_errors(paths)):
            raise build_bad_images_error(list(files.values()), SKIP_BAD_HINT)
    return PixelSource(extractor, files)


def encode_split(
    split: Split, vocabulary: Vocabulary, store: FeatureSource, extractor: Extractor, prompt: str | None = None
) -> EncodedSplit:
    """Return the `EncodedSplit` of the kind that the model with `extractor` reads. `prompt` is `PromptedSplit`'s."""
    if isinstance(extractor, VlmExtractor):
        return PromptedSplit(split, vocabulary, store, extractor, prompt)
    return EncodedSplit(split, vocabulary, store)
