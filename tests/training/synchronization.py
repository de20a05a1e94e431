"""Counts the operations that would synchronize the host with a GPU. They are the same on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class SynchronizationCounter(TorchDispatchMode):
    """Counts reads of values, data-dependent shapes, and tensors that are built from Python lists."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten.index.Tensor:
            self.count += any(index is not None and index.dtype == torch.bool for index in arguments[1])
        elif operation is torch.ops.aten.lift_fresh.default:
            self.count += arguments[0].ndim > 0
        else:
            self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
        return operation(*arguments, **keywords or {})


def count_synchronizations(function, *arguments):
    """Return the number of host synchronizations in `function(*arguments)`."""
    with SynchronizationCounter() as counter:
        function(*arguments)
    return counter.count
