"""`torch.compile` for the sequences of element-wise operations that a training step repeats most.

A whole model does not compile well: its loops are as long as the batch's captions. These small functions have no loop,
and compile once for all sizes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps

import torch

_is_enabled = False


@contextmanager
def enable_compilation(enabled: bool) -> Iterator[None]:
    """Within the block, compile the functions decorated with `compile_when_enabled` if `enabled` is true."""
    global _is_enabled
    was_enabled, _is_enabled = _is_enabled, enabled
    try:
        yield
    finally:
        _is_enabled = was_enabled


def compile_when_enabled[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return a wrapper that runs `function` compiled inside `enable_compilation`, while gradients are enabled.

    Decoding therefore stays eager, so that a caption does not depend on `trainer.compile`.
    """
    get_compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def dispatch_call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return (get_compiled() if _is_enabled and torch.is_grad_enabled() else function)(*args, **kwargs)

    return dispatch_call
