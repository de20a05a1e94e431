"""Extracts the features that the store lacks, shared among any number of processes."""

import logging
import sys
import time
from collections.abc import Mapping
from itertools import compress
from pathlib import Path

from tqdm import tqdm

from captioner.runtime import signals
from captioner.runtime.distributed import DistributedContext
from captioner.storage.digests import map_files_cached
from captioner.storage.locks import try_lock
from captioner.vision.extractor import Extractor
from captioner.vision.images import SKIP_BAD_HINT, BadImageError, build_bad_images_error, needs_color_conversion
from captioner.vision.store import FeatureStore

SHARD_SIZE = 128  # images

log = logging.getLogger(__name__)


def extract_to_store(
    extractor: Extractor, files: Mapping[str, Path], distributed: DistributedContext, hint: str = SKIP_BAD_HINT
) -> FeatureStore:
    """Return the store of `extractor`, after adding each of `files` (image digest to path) that it lacks.

    Each process, of this job or of another, extracts the first shard that is not locked. A job's ranks synchronize
    after every shard, so none waits long in a collective. The shard boundaries are the same after an interruption, so
    each image is in the same batch and gets bit-identical features. `hint` ends the error that lists the images that
    fail to decode.
    """
    store = extractor.store_class(extractor.key, _find_store_entries(extractor, files, distributed))
    missing = [image for image in files if image not in store]
    shards = [missing[start : start + SHARD_SIZE] for start in range(0, len(missing), SHARD_SIZE)]
    interval = 0.1 if sys.stderr.isatty() else 15  # a log file keeps every refresh of the progress bar
    is_hidden = not (missing and distributed.is_global_zero)
    with tqdm(total=len(missing), desc="Extracting", unit="image", mininterval=interval, disable=is_hidden) as progress:
        while distributed.all_reduce_max(len(shards))[0]:
            with distributed.synchronize_errors():
                try:
                    if not any(_extract_shard(shard, store, extractor, files, progress) for shard in shards):
                        time.sleep(0.1)
                except BadImageError as error:
                    remaining_paths = [files[image] for shard in shards for image in shard]
                    raise build_bad_images_error(remaining_paths, hint) from error
            distributed.raise_if_interrupted()
            store.refresh()
            shards = [shard for shard in shards if not all(image in store for image in shard)]
            progress.update(len(missing) - sum(map(len, shards)) - progress.n)
    for hardware, count in store.count_by_other_hardware(files).items():
        log.info("Reusing the features of %d of %d images from other hardware (%s).", count, len(files), hardware)
    return store


def find_color_entries(files: Mapping[str, Path]) -> dict[str, str]:
    """Return a store entry for each of `files`, by digest, whose ICC profile changes its pixels.

    A store may hold a row under such a file's plain digest that was extracted with the profile ignored. The entry gives
    it another row name, and leaves the rows of all other files in use.
    """
    is_converted = map_files_cached("icc-1", needs_color_conversion, list(files.values()))
    return dict.fromkeys(compress(files, is_converted), "ICC:sRGB")


def _find_store_entries(
    extractor: Extractor, files: Mapping[str, Path], distributed: DistributedContext
) -> dict[str, str]:
    """Return the `FeatureStore.entries` of `files`: their names in the region file, and their color conversion."""
    entries: dict[str, str] = {}
    if extractor.region_file is not None:
        with distributed.synchronize_errors():
            entries = dict(zip(files, extractor.region_file.resolve_names(list(files.values())), strict=True))
            if distributed.is_global_zero:
                extractor.region_file.warn_about_duplicates(files)
    if not extractor.precomputed:
        for image, entry in find_color_entries(files).items():
            entries[image] = f"{entries[image]} {entry}" if image in entries else entry
    return entries


def _extract_shard(
    shard: list[str], store: FeatureStore, extractor: Extractor, files: Mapping[str, Path], progress: tqdm
) -> bool:
    """Add the images of `shard` to `store`. Return False if another process has locked it or has just written it.

    A pending signal abandons the shard, and returns True so that the caller starts no other.
    """
    with try_lock(store.get_lock_path(shard)) as is_acquired:
        if not is_acquired:
            return False
        store.refresh()
        if all(image in store for image in shard):
            return False
        boxes = None if extractor.precomputed else store.find_shared_boxes(shard)
        batches = []
        for regions in extractor.extract_batches([files[image] for image in shard], boxes):
            if signals.get_pending_priority():
                return True
            batches.append(regions)
            progress.update(len(regions.mask))
        store.add_missing_regions(shard, batches[0].concatenate(batches), extractor.widths)
        return True
