"""The disk cache of a frozen text tower's outputs, keyed by sentence."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from captioner.errors import UserError
from captioner.storage.cache import get_cache_directory
from captioner.storage.digests import compute_digest
from captioner.storage.shards import Shard, Shards

FORMAT = 1


class TextStore(Shards[slice]):
    """The outputs of the text tower that `key` describes. It is empty until `refresh` or `add_sentences` is called."""

    def __init__(self, key: Mapping[str, Any]) -> None:
        super().__init__(get_cache_directory() / "sentences" / compute_digest({"format": FORMAT, **key}))

    def __contains__(self, sentence: str) -> bool:
        return self._find_rows(sentence) is not None

    def __getitem__(self, sentence: str) -> Tensor:
        shard, rows = self._get_rows(sentence)
        return torch.from_numpy(shard.arrays["rows"][rows])

    def add_sentences(self, sentences: Sequence[str], rows: Sequence[Tensor]) -> None:
        """Store the `rows` [1 + words, D] of each of `sentences`, unless the cache is read-only or full."""
        path = self.directory / f"{compute_digest(list(sentences))}.safetensors"
        row_counts = dict(zip(sentences, map(len, rows), strict=True))
        with suppress(UserError):
            self._write_shard(path, {"rows": torch.cat(list(rows))}, {"sentences": row_counts})

    def _list_rows(self, shard: Shard) -> Iterator[tuple[str, slice]]:
        start = 0
        for sentence, row_count in shard.metadata["sentences"].items():
            yield sentence, slice(start, start + row_count)
            start += row_count
