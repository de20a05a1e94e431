"""A loss and its gradients as one CUDA graph.

These models are so small that launching their kernels takes a GPU several times as long as running them. A graph
replays all the kernels of a forward and a backward pass with one launch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captioner.runtime.devices import get_matmul_dtype

MAX_GRAPH_COUNT = 24  # of one loss. Each holds a copy of the gradients; inputs of further shapes run without a graph


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # the buffers that a replay reads
    loss: Tensor
    gradients: Sequence[Tensor | None]


class CapturedLoss:
    """Computes `compute_loss(module, *inputs)` from a CUDA graph for each combination of input shapes.

    `compute_loss` must return a scalar, read no value from the device, and have no side effect. The result is
    differentiable with respect to the parameters of `module` alone. Call `backward` before the next call.
    """

    def __init__(self, module: nn.Module, compute_loss: Callable[..., Tensor]) -> None:
        self._loss_module = _LossModule(module, compute_loss)
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._graphs: dict[object, _Graph] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        parameters = self._parameters
        if not parameters:
            return self._loss_module(*inputs)
        key = (*(tensor.shape for tensor in inputs), get_matmul_dtype(parameters[0]), self._loss_module.module.training)
        if key not in self._graphs:
            if len(self._graphs) == MAX_GRAPH_COUNT:
                return self._loss_module(*inputs)
            self._graphs[key] = self._capture_graph(inputs)
        graph = self._graphs[key]
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        graph.graph.replay()
        # An unused parameter must stay out of the autograd graph, or DDP would wait for its gradient.
        pairs = [pair for pair in zip(parameters, graph.gradients, strict=True) if pair[1] is not None]
        return _AttachGradients.apply(graph.loss, [gradient for _, gradient in pairs], *(value for value, _ in pairs))

    def _capture_graph(self, inputs: Sequence[Tensor]) -> _Graph:
        buffers, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
        memory_pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # The warm-up creates library handles, which a capture cannot. It must not advance the step's random numbers.
        with torch.random.fork_rng([buffers[0].device]):
            self._compute_gradients(buffers)
            with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
                loss, gradients = self._compute_gradients(buffers)
        return _Graph(graph, buffers, loss, gradients)

    def _compute_gradients(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor | None]]:
        # The aliases share the parameters' memory, but neither their autograd nodes, which belong to another stream,
        # nor their entries in autocast's cache, which a replay would not refresh.
        aliases = {parameter: parameter.detach().requires_grad_() for parameter in self._parameters}
        # Each submodule is named once. Given two names for a shared one, torch would leave the alias in it.
        replacements = {
            name: aliases[parameter]
            for prefix, submodule in self._loss_module.named_modules()
            for name, parameter in submodule.named_parameters(prefix, recurse=False)
            if parameter in aliases
        }
        torch.clear_autocast_cache()
        loss = torch.func.functional_call(self._loss_module, replacements, tuple(inputs), tie_weights=False)
        torch.clear_autocast_cache()
        with torch.autocast(loss.device.type, enabled=False):
            return loss.detach(), torch.autograd.grad(loss, list(aliases.values()), allow_unused=True)


class _LossModule(nn.Module):
    def __init__(self, module: nn.Module, compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.compute_loss = module, compute_loss

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.compute_loss(self.module, *inputs)


class _AttachGradients(torch.autograd.Function):
    """Presents a loss whose gradients are already computed to autograd, and so to DDP and gradient accumulation."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, loss_gradient)


def can_capture(module: nn.Module, features: Tensor) -> bool:
    """Return whether a computation of `module` on the region `features` can be a CUDA graph.

    A replay runs no Python, so a user's own class or a forward hook rules it out, as does a module that sets
    `is_capturable = False`. So does fp16, whose loss scale arrives only after the gradients have been computed.
    """
    uses_fp16 = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16
    return (
        features.is_cuda
        and not (features.requires_grad or uses_fp16 or torch.is_anomaly_enabled())
        and all(
            type(submodule).__module__.startswith(("captioner.", "torch."))
            and getattr(submodule, "is_capturable", True)
            and not (submodule._forward_hooks or submodule._forward_pre_hooks)
            for submodule in module.modules()
        )
    )
