"""The Lightning data module."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from captioner.data.prompted_split import PromptedSplit
from captioner.errors import UserError
from captioner.runtime.prefetch import map_prefetched
from captioner.structures import Captions, Regions
from captioner.training.state import TrainingState
from captioner.vision.augmentation import Augmentation


class TrainingBatch(NamedTuple):
    """One rank's shard of a global batch."""

    regions: Regions
    captions: Captions
    images: list[int]  # indices into the training split
    pixels: Tensor | None  # [B, H, W, 3], if the backbone is fine-tuned


class BatchLoader:
    """Yields this rank's shard of every remaining batch of the run. Its length is that of one epoch.

    All epochs draw from one iterator, so prefetching continues across their boundaries and a resumed run starts in
    mid-epoch. The order follows from the seed and the step alone, so there is no loader state to save.
    """

    def __init__(self, state: TrainingState) -> None:
        self.state, self.batch_schedule, self.distributed = state, state.batch_schedule, state.distributed
        if self.batch_schedule.batch_size < self.distributed.world_size:
            raise UserError(
                f"A batch of {self.batch_schedule.batch_size} images cannot be shared by "
                f"{self.distributed.world_size} processes. "
                "Raise loader.batch_size, which counts the images of all processes, or use fewer."
            )
        self.augmentation = Augmentation.from_config(state.config)
        worker_count = state.config.loader.workers
        self.pin_memory = state.config.loader.pin_memory and self.distributed.device.type == "cuda"
        step = state.progress.step
        index_batches = enumerate(
            self.batch_schedule.iterate_batches(step), step * self.batch_schedule.batches_per_step
        )
        self._batches = map_prefetched(self._load_batch, index_batches, worker_count, prefetch_count=2 * worker_count)

    def __len__(self) -> int:
        return self.batch_schedule.steps_per_epoch * self.batch_schedule.batches_per_step

    def __iter__(self) -> Iterator[TrainingBatch]:
        return self._batches

    def close(self) -> None:
        """Release the iterator, which stops its prefetching threads."""
        self._batches = iter(())

    def _load_batch(self, indexed_batch: tuple[int, np.ndarray]) -> TrainingBatch:
        batch_index, global_indices = indexed_batch
        data, fine_tuner = self.state.data, self.state.fine_tuner
        images = np.array_split(global_indices, self.distributed.world_size)[self.distributed.rank].tolist()
        if self.augmentation and isinstance(data, PromptedSplit) and not data.extractor.reads_features:
            regions = data.read_augmented_regions(images, self.augmentation, batch_index)
        else:
            regions = data.read_regions(images)
        captions = data.get_captions(images)
        pixels = None
        if fine_tuner:
            pixels, regions = fine_tuner.load_training_pixels(data.split, images, regions, batch_index)
        if self.pin_memory:
            with torch.cuda.device(
                self.distributed.device
            ):  # a new thread would otherwise open a context on the first GPU
                regions, captions = regions.pin_memory(), Captions(*(tensor.pin_memory() for tensor in captions))
        return TrainingBatch(regions, captions, images, pixels)


class CaptioningDataModule(LightningDataModule):
    """Serves the batches of `state`, whose features are already in the feature store."""

    def __init__(self, state: TrainingState) -> None:
        super().__init__()
        self.loader = BatchLoader(state)

    def train_dataloader(self) -> BatchLoader:
        return self.loader

    def val_dataloader(self) -> range:
        """Return a single placeholder batch: CIDEr and retrieval ranks are defined on the whole split.

        `Evaluator` shards the split across ranks, without the repeated items of a distributed sampler.
        """
        return range(1)

    def teardown(self, stage: str) -> None:
        self.loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.loader.close()
