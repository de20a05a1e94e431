"""The benchmark's data sets: Flickr8k if it is supplied, and generated ones."""

import itertools
import json
import os
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.context import DEVICE, BenchmarkContext
from captioner.config.composition import compose
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.runtime.distributed import DistributedContext
from captioner.storage.digests import compute_file_digests
from captioner.structures import FeatureWidths, Regions
from captioner.text.vocabulary import Vocabulary
from captioner.vision.extraction import SHARD_SIZE, extract_to_store
from captioner.vision.extractor import Extractor, describe_extractor
from captioner.vision.store import FeatureStore

CAPTIONS_PER_IMAGE, REGION_COUNT = 5, 17


class Dataset:
    """The data that `overrides` select, with its feature store in `cache_directory`."""

    def __init__(self, overrides: list[str], cache_directory: Path) -> None:
        self.overrides, self.cache_directory, self.config = overrides, cache_directory, compose("train", overrides)

    def select_cache(self) -> "Dataset":
        """Point `CAPTIONER_CACHE` at this data set's store, and return the data set."""
        os.environ["CAPTIONER_CACHE"] = str(self.cache_directory)
        return self

    @cached_property
    def splits(self) -> tuple[EncodedSplit, EncodedSplit]:
        """The training and validation splits. The first access fills the store."""
        corpus, extractor = read_corpus(self.config.data), Extractor(describe_extractor(self.config), DEVICE)
        train, val = (Split.from_corpus(corpus, name) for name in ("train", "val"))
        store = extract_to_store(extractor, train.files | val.files, DistributedContext(DEVICE))
        vocabulary = Vocabulary.from_captions(train.words, self.config.vocabulary.min_count)
        return EncodedSplit(train, vocabulary, store), EncodedSplit(val, vocabulary, store)


def generate_captions(image_count: int, word_count: int) -> list[list[str]]:
    """Return each image's captions, with COCO's lengths and with Zipfian word frequencies."""
    random, letters = np.random.default_rng(0), str.maketrans("0123456789", "bcdfghjklm")
    words = np.array([str(index).translate(letters) + "o" for index in range(word_count)])
    weights = 1 / np.arange(1, word_count + 1)
    lengths = 7 + random.geometric(0.3, image_count * CAPTIONS_PER_IMAGE)
    text = iter(words[random.choice(word_count, lengths.sum(), p=weights / weights.sum())].tolist())
    captions = (" ".join(itertools.islice(text, length)).capitalize() + "." for length in lengths)
    return list(map(list, itertools.batched(captions, CAPTIONS_PER_IMAGE)))


@cache
def generate_dataset(context: BenchmarkContext, image_count: int, word_count: int, feature_width: int) -> Dataset:
    """Return data like Karpathy's COCO file, with 4% for validation and 4% for testing, and random stored features."""
    root, held_out_count, records = context.make_directory(), image_count * 5 // 123, []
    for index, captions in enumerate(generate_captions(image_count, word_count)):
        (root / f"{index}.ppm").write_bytes(b"P6 1 1 255\n" + index.to_bytes(3))
        sentences = [{"raw": text, "tokens": text[:-1].lower().split()} for text in captions]
        split = "val" if index < held_out_count else "test" if index < 2 * held_out_count else "train"
        records.append({"filename": f"{index}.ppm", "split": split, "sentences": sentences})
    (root / "dataset.json").write_text(json.dumps({"images": records}))
    overrides = ["data=karpathy", f"data.root={root}", "regions=grid", "backbone=untrained"]
    dataset = Dataset(overrides, context.make_directory()).select_cache()
    store = FeatureStore(Extractor(describe_extractor(dataset.config), DEVICE).key)
    for digests in itertools.batched(compute_file_digests([root / r["filename"] for r in records]), SHARD_SIZE):
        shape = (len(digests), REGION_COUNT)
        regions = Regions(torch.randn(*shape, feature_width).half(), torch.rand(*shape, 4), torch.ones(shape).bool())
        store.add_regions(digests, regions, FeatureWidths(feature_width, feature_width))
    return dataset


@cache
def get_flickr8k(context: BenchmarkContext, extractor_overrides: str = "regions=grid backbone=siglip2") -> Dataset:
    overrides = ["data=flickr8k", f"data.root={context.arguments.flickr8k}", *extractor_overrides.split()]
    return Dataset(overrides, context.user_cache_directory)


def prepare_main_dataset(context: BenchmarkContext) -> Dataset:
    """Return Flickr8k, or generated data of its size, with its features stored."""
    dataset = get_flickr8k(context) if context.arguments.flickr8k else generate_dataset(context, 6600, 2600, 768)
    assert dataset.select_cache().splits
    return dataset


def generate_photos(context: BenchmarkContext, size: tuple[int, int], count: int = 100) -> Path:
    """Return a directory of `count` JPEG files of smooth noise."""
    directory, random = context.make_directory(), np.random.default_rng(0)
    for index in range(count):
        noise = Image.fromarray(random.integers(0, 256, (size[1] // 4, size[0] // 4, 3), dtype=np.uint8))
        noise.resize(size).save(directory / f"{index}.jpg", quality=90)
    return directory
