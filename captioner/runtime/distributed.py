"""A job's process group and its collective operations. With one process, none of them communicates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from captioner.errors import UserError
from captioner.runtime import signals
from captioner.runtime.devices import get_default_device


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Every method is a collective, which all ranks must call in the same order."""

    device: torch.device = field(default_factory=get_default_device)
    rank: int = 0
    world_size: int = 1

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0, which logs and writes the job's files."""
        return self.rank == 0

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each of `values` over the ranks. It runs on the CPU, so it does not stall a GPU."""
        if self.world_size == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.long)
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
        return maxima.tolist()

    def all_gather_counts(self, count: int) -> list[int]:
        """Return every rank's non-negative `count`, in rank order."""
        return self.all_reduce_max(*(count if rank == self.rank else 0 for rank in range(self.world_size)))

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Return every rank's `rows`, concatenated in rank order, with gradients. The row counts may differ.

        When each rank computes the same loss from the result, DDP's mean of gradients is that loss's gradient.
        """
        if self.world_size == 1:
            return rows
        counts = self.all_gather_counts(len(rows))
        before, after = sum(counts[: self.rank]), sum(counts[self.rank + 1 :])
        padded = torch.cat([rows.new_zeros(before, *rows.shape[1:]), rows, rows.new_zeros(after, *rows.shape[1:])])
        return _AllReduceSum.apply(padded)

    def raise_if_interrupted(self) -> None:
        """Raise `signals.Interrupted` on every rank if any rank has received a deferred signal."""
        (priority,) = self.all_reduce_max(signals.get_pending_priority())
        if priority:
            raise signals.Interrupted(signals.HANDLED_SIGNALS[priority - 1])

    def map_sharded[T, R](self, function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
        """Return `function` of each of `items` on every rank, computing each result on only one rank.

        `description` labels the progress bar. A deferred signal raises `signals.Interrupted` between items.
        """
        local_results = []
        starts = range(0, len(items), self.world_size)
        for start in tqdm(starts, description, leave=False, delay=2, disable=None if self.is_global_zero else True):
            self.raise_if_interrupted()
            if start + self.rank < len(items):
                local_results.append(function(items[start + self.rank]))
        results_by_rank = self.all_gather_object(local_results)
        return [results_by_rank[index % self.world_size][index // self.world_size] for index in range(len(items))]

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """End the block with a barrier, and raise one rank's `UserError` on every rank, so that none hangs."""
        local_error = None
        try:
            yield
        except UserError as error:
            local_error = error
        for message in self.all_gather_object(None if local_error is None else str(local_error)):
            if message is not None:
                raise local_error or UserError(message)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, gradient)
