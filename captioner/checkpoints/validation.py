"""Checks that a checkpoint's weights are usable and match its config, before they cost much memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captioner.errors import UserError
from captioner.registry import Spec

# Building a model also allocates tied weights twice, and buffers that are not saved, such as attention masks.
_LIMIT_FACTOR, _LIMIT_MARGIN = 4, 2**27
_MIN_ELEMENT_COUNT = 2**14  # charged for each tensor, which bounds the number of layers
_SHAPE_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_MODEL_GROUPS = ("generator", "describer", "encoder", "alignment", "ranking_loss", "projection", "boltzmann")


class AllocationLimit(TorchFunctionMode):
    """A context that refuses to create far more tensor elements than `state_dict` holds, before allocating them.

    Unlike a trial build on the meta device, it builds the model once, and also stops an excessive number of layers.
    """

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.stored_count = sum({tensor.data_ptr(): tensor.numel() for tensor in state_dict.values()}.values())
        self.remaining_count = _LIMIT_FACTOR * self.stored_count + _LIMIT_MARGIN

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if shape := _get_requested_shape(func, args):
            self.remaining_count -= max(math.prod(shape), _MIN_ELEMENT_COUNT)
            if self.remaining_count < 0:
                raise UserError(
                    f"The checkpoint's weights do not fit its config, which describes a model far larger than its "
                    f"{self.stored_count:,} values (at a tensor of shape {list(shape)}). Use an unedited checkpoint."
                )
        return func(*args, **(kwargs or {}))


def has_custom_components(config: Spec) -> bool:
    """Return whether the model that the stored `config` describes includes a class from outside this package."""
    return any("." in str((config.get(group) or {}).get("kind")) for group in _MODEL_GROUPS)


def check_values(tensors: Iterable[tuple[str, Any]], source: object, allow_infinity: bool) -> None:
    """Raise UserError if one of the named `tensors` from `source` holds NaN, or infinity without `allow_infinity`."""
    for name, tensor in tensors:
        if not isinstance(tensor, Tensor):  # a custom module's extra state
            continue
        if tensor.nbytes > tensor.untyped_storage().nbytes() and tensor.numel() > _LIMIT_MARGIN:
            raise UserError(f"{source} has been edited: {name} has the shape {list(tensor.shape)}, without its values.")
        # A finite sum proves that every value is finite, and is much faster to compute.
        if not tensor.is_floating_point() or tensor.sum().isfinite():
            continue
        if tensor.isnan().any() or (not allow_infinity and tensor.isinf().any()):
            raise UserError(
                f"{source} has NaN or infinite values in {name}: training diverged, or the file is damaged. "
                "Use another checkpoint, or train again with a lower optimizer.lr."
            )


def check_shapes(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    """Raise UserError unless the stored state dict `actual` has the names and shapes of the model's, `expected`."""
    expected_shapes, actual_shapes = (
        {name: list(getattr(value, "shape", ())) for name, value in state_dict.items()}
        for state_dict in (expected, actual)
    )
    names = [name for name in expected_shapes | actual_shapes if expected_shapes.get(name) != actual_shapes.get(name)]
    if names:
        raise UserError(
            f"The checkpoint's weights do not fit its config in {len(names)} tensors: {names[0]} is "
            f"{actual_shapes.get(names[0], 'absent')} in the weights and {expected_shapes.get(names[0], 'absent')} "
            "in the configured model. Use an unedited checkpoint."
        )


def _get_requested_shape(func: Callable[..., Any], args: Sequence[Any]) -> Sequence[int]:
    """Return the shape of the tensor that `func(*args)` creates, or () if `func` is not a tensor factory."""
    if args and (func in _SHAPE_FACTORIES or func is torch.full):
        shape = args[0] if isinstance(args[0], Sequence) else args
    elif args and func is torch.eye:
        shape = (args[0], args[-1])
    else:
        return ()
    return shape if all(isinstance(size, int) for size in shape) else ()
