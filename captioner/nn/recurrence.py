"""The cells of recurrent networks. Each takes inputs that were projected beforehand, outside the time loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from captioner.nn.compilation import compile_when_enabled
from captioner.runtime.devices import get_matmul_dtype, make_prepacked_linear

LinearMap = Callable[[Tensor], Tensor]
_StepRecords = dict[Any, tuple[Tensor, Tensor]]  # each step's input, and the gradient of its output


def make_recurrent_linear(weight: Tensor, bias: Tensor | None = None) -> LinearMap:
    """Return the linear map of `weight` and `bias`, for all the steps of one forward pass through a time loop.

    Autograd would cast the weight, and write a gradient of its whole size, at every step, however few captions are
    still active. Here it is cast once, and its gradient is one matrix product over all the steps.
    """
    dtype = get_matmul_dtype(weight)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if not weight.requires_grad or torch.compiler.is_compiling():  # the compiler cannot trace the deferred gradient
        return lambda inputs: nn.functional.linear(inputs.to(dtype), weight, bias)
    records = _StepRecords()
    shared_weight = _DeferredWeightGradient.apply(weight, bias, records)
    maps = (make_prepacked_linear(weight, bias), make_prepacked_linear(weight.T))
    return lambda inputs: _LinearStep.apply(inputs.to(dtype), shared_weight, maps, records)


class _DeferredWeightGradient(torch.autograd.Function):
    """Computes the gradients of the weight and bias. Every step depends on its output, so its backward runs last."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, records: _StepRecords) -> Tensor:
        ctx.records = records
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, Tensor | None, None]:
        inputs, gradients = map(torch.cat, zip(*ctx.records.values(), strict=True))
        ctx.records.clear()
        return gradients.T @ inputs, gradients.sum(0) if ctx.needs_input_grad[1] else None, None


class _LinearStep(torch.autograd.Function):
    """Applies the map at one step. Its backward returns the input's gradient, and records what the weight's needs."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, shared_weight: Tensor, maps: tuple[LinearMap, LinearMap], records: _StepRecords
    ) -> Tensor:
        ctx.records, (forward_map, ctx.backward_map) = records, maps
        ctx.save_for_backward(inputs)
        return forward_map(inputs.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (inputs,) = ctx.saved_tensors
        flat_gradient = gradient.flatten(0, -2)
        ctx.records[id(ctx)] = inputs.detach().flatten(0, -2), flat_gradient
        return ctx.backward_map(flat_gradient).view(inputs.shape), None, None, None


def apply_relu_cell(recurrent_projection: LinearMap, inputs: Tensor, hidden: Tensor) -> tuple[Tensor]:
    """Return the next state of the RNNs of Karpathy and Fei-Fei (2015), from `inputs` and `hidden`, each [..., D]."""
    return ((inputs + recurrent_projection(hidden)).relu(),)


def apply_gru_cell(recurrent_projection: LinearMap, inputs: Tensor, hidden: Tensor) -> tuple[Tensor]:
    """Return the state after `hidden` [..., D]. `inputs` [..., 3 D] is in torch's order: reset, update, candidate."""
    if _has_fused_cells(hidden):
        kernel = torch.ops.aten._thnn_fused_gru_cell
        return (_apply_fused_cell(kernel, inputs, recurrent_projection(hidden), hidden)[0],)
    widths = [2 * hidden.shape[-1], hidden.shape[-1]]
    input_gates, input_candidate = inputs.split(widths, dim=-1)
    recurrent_gates, recurrent_candidate = recurrent_projection(hidden).split(widths, dim=-1)
    reset_gate, update_gate = (input_gates + recurrent_gates).sigmoid().chunk(2, dim=-1)
    return (input_candidate.addcmul(reset_gate, recurrent_candidate).tanh().lerp(hidden, update_gate),)


def apply_lstm_cell(
    recurrent_projection: LinearMap, inputs: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the states after `hidden` and `cell`, each [..., D], given the projected `inputs` [..., 4 D]."""
    return apply_lstm_gates(recurrent_projection(hidden), cell, inputs)


@compile_when_enabled
def apply_lstm_gates(gates: Tensor, cell: Tensor, input_gates: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the next hidden state and cell state, from the sum of `gates` and `input_gates`, each [..., 4 D]."""
    if _has_fused_cells(cell):
        input_gates = torch.zeros_like(gates) if input_gates is None else input_gates
        hidden, cell = _apply_fused_cell(torch.ops.aten._thnn_fused_lstm_cell, input_gates, gates, cell)
        return hidden, cell
    gates = gates if input_gates is None else input_gates + gates
    input_gate, forget_gate, cell_candidate, output_gate = gates.chunk(4, dim=-1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _has_fused_cells(state: Tensor) -> bool:
    return state.is_cuda and not torch.compiler.is_compiling()


def _apply_fused_cell(kernel: Any, input_gates: Tensor, recurrent_gates: Tensor, state: Tensor) -> list[Tensor]:
    """Return the new states from the CUDA kernel behind `nn.LSTMCell` or `nn.GRUCell`, which takes only matrices."""
    matrices = (tensor.flatten(0, -2).to(recurrent_gates.dtype) for tensor in (input_gates, recurrent_gates, state))
    *new_states, _workspace = kernel(*matrices)
    return [tensor.view(state.shape) for tensor in new_states]
