"""Shards a vision-language model's weights, gradients and optimizer state over the ranks, with FSDP2.

Checkpoints hold whole tensors, so a run can be resumed with any strategy and number of processes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from captioner.config.schema import TrainConfig
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.runtime.distributed import DistributedContext
from captioner.vlm.generator import VlmGenerator

FSDP = "fsdp"


def validate_sharding(config: TrainConfig, distributed: DistributedContext) -> None:
    """Raise `UserError` if `config` has `trainer.strategy=fsdp` with a setting that FSDP does not support."""
    self_critical = config.objectives.self_critical
    conflicts = {
        "needs experiment=vlm, as other models fit on one device": config.vlm is None,
        f"needs 2 or more processes; got {distributed.world_size}": distributed.world_size < 2,
        "needs trainer.precision=bf16-mixed or 32-true": str(config.trainer.precision).startswith("16"),
        # Every forward pass is a collective, and the ranks' samples would end after different numbers of them.
        "does not support self-critical training": self_critical is not None and self_critical.weight > 0,
    }
    if config.trainer.strategy == FSDP and (conflict := next(filter(conflicts.get, conflicts), None)):
        raise UserError(f"trainer.strategy=fsdp {conflict}. Change that, or set trainer.strategy=auto.")


def shard_models(models: Sequence[Model], distributed: DistributedContext) -> None:
    """Shard `models`, which are copies of one, and move the shards to the device. One block is moved at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(distributed.device.type, (distributed.world_size,))
    generators = [model.generator for model in models if isinstance(model.generator, VlmGenerator)]
    for layers in zip(*(reversed(generator.list_layers()) for generator in generators), strict=True):
        for layer in layers:
            fully_shard(layer, mesh=mesh)
    for generator in generators:
        # An in-place operation on a view of the logits would drop FSDP's hook for the backward pass.
        generator.register_forward_hook(lambda _, __, logits: logits.clone())
        # A root that stayed gathered after a validation would miss the updates of the weight average.
        fully_shard(generator, mesh=mesh, reshard_after_forward=True)
        for method_name in ("start", "step"):
            register_fsdp_forward_method(generator, method_name)


def gather_shards(value: Any) -> Any:
    """Return the nested `value` with each sharded tensor whole, on the CPU. Every rank must call this."""
    if isinstance(value, Mapping):
        return {key: gather_shards(item) for key, item in value.items()}
    if isinstance(value, list):
        return [gather_shards(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    return (value.full_tensor() if hasattr(value, "full_tensor") else value).cpu()


def shard_like(tensor: Any, reference: Any) -> Any:
    """Return this rank's shard of `tensor` if `reference` is sharded and of the same shape, and otherwise `tensor`."""
    if not hasattr(reference, "device_mesh") or not isinstance(tensor, Tensor) or tensor.shape != reference.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None)


def load_optimizer_state(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Load `state_dict`, whose tensors are whole, into `optimizer`, whose parameters may be sharded."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = dict(state_dict["state"])
    for index, parameter in enumerate(parameters):
        if index in state:
            state[index] = {key: shard_like(value, parameter) for key, value in state[index].items()}
    optimizer.load_state_dict({**state_dict, "state": state})


class ReplicatedContext(DistributedContext):
    """A context in which every rank computes every item, as each pass of a sharded model needs all of them."""

    def map_sharded[T, R](self, function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
        results = []
        for item in items:
            self.raise_if_interrupted()
            results.append(function(item))
        return results
