"""Replays a search from CUDA graphs, one for each segment of tokens between two checks for finished captions."""

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from captioner.decoding.base import Decoded, Search
from captioner.generators.base import Generator
from captioner.nn.cuda_graphs import can_capture
from captioner.runtime.devices import get_matmul_dtype

# A search loop: `loop(generator, keep, is_static, *inputs)`. It yields the captions so far and which rows are
# unfinished. With `is_static`, it yields at each check and keeps finished rows; otherwise it drops them, and yields
# once, at the end.
SearchLoop = Callable[..., Iterator[tuple[Decoded, Tensor]]]

_MAX_CAPTURE_COUNT = 8  # of one generator
_MAX_CAPTURED_LENGTH = 128  # tokens. Every segment is captured, though few captions reach a long limit


class _Segment(NamedTuple):
    graph: torch.cuda.CUDAGraph
    decoded: Decoded
    has_unfinished: Tensor


class _CapturedSearch:
    def __init__(self, search: Search, loop: SearchLoop, generator: Generator, keep: int, *inputs: Tensor) -> None:
        self.inputs, self.segments = [tensor.clone() for tensor in inputs], list[_Segment]()
        iterator, memory_pool = loop(generator, keep, True, *self.inputs), torch.cuda.graph_pool_handle()
        torch.clear_autocast_cache()  # the weights must be cast inside the graph, or a replay would miss their updates
        for _ in search.list_check_lengths(inputs[0].device):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
                decoded, is_unfinished = next(iterator)
                self.segments.append(_Segment(graph, decoded, is_unfinished.any()))
        torch.clear_autocast_cache()

    def replay_graphs(self, *inputs: Tensor) -> Decoded:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        for segment in self.segments:
            segment.graph.replay()
            if not segment.has_unfinished:
                break
        return Decoded(*(tensor.clone() for tensor in segment.decoded))


_captures: WeakKeyDictionary[Generator, dict[object, _CapturedSearch | None]] = WeakKeyDictionary()
_lock = threading.Lock()  # a graph's buffers serve one caller at a time


@torch.no_grad()
def run_search(search: Search, loop: SearchLoop, generator: Generator, keep: int, *inputs: Tensor) -> Decoded:
    """Return the result of `loop` on `inputs`, of which the first is the region features.

    On a GPU, a search whose options and shapes have been seen before is captured, and from then on replayed. The first
    run is the warm-up that a capture needs, and spares a single call the cost of one.
    """
    if search.max_length <= _MAX_CAPTURED_LENGTH and can_capture(generator, inputs[0]):
        weights = [*generator.parameters(), *generator.buffers()]
        key = (
            *(type(search), repr(vars(search)), keep, generator.training, get_matmul_dtype(weights[0])),
            *((tensor.shape, tensor.dtype) for tensor in inputs),
            *(tensor.data_ptr() for tensor in weights),
        )
        with _lock:
            captures = _captures.setdefault(generator, {})
            if key in captures:
                captures[key] = captured = captures.pop(key) or _CapturedSearch(search, loop, generator, keep, *inputs)
                return captured.replay_graphs(*inputs)
            if len(captures) == _MAX_CAPTURE_COUNT:
                del captures[next(iter(captures))]  # the least recently used
            captures[key] = None
    return next(loop(generator, keep, False, *inputs))[0]
