"""The interface of training objectives. Each module of this package implements one."""

from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from captioner.config.schema import ObjectivesConfig
from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.registry import build_component
from captioner.runtime.distributed import DistributedContext
from captioner.structures import Captions, Regions


class Step(NamedTuple):
    """One rank's shard of a batch, and the position of that batch in the run."""

    regions: Regions
    captions: Captions
    images: list[int]  # indices into the training split
    completed_fraction: float  # of the run's optimizer steps
    epoch: float  # the number of completed epochs
    distributed: DistributedContext  # this rank, and the collectives over all ranks
    logged: dict[str, Tensor | float]  # scalars that an objective adds are logged as `train/NAME`
    use_cuda_graphs: bool = False  # `trainer.cuda_graphs`


class _InitializedModule(nn.Module):
    """A module whose parameters are registered even if its constructor omits `super().__init__()`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        nn.Module.__init__(module)
        return module


class Objective(_InitializedModule):
    """A loss term. Its own parameters are trained, synchronized across ranks, and saved in `last.ckpt`."""

    needs: str | None = None  # the attribute of the model without which the objective is disabled

    def __init__(self) -> None:
        super().__init__()

    def prepare(self, model: Model, data: EncodedSplit) -> None:
        """Receive the `model` and the training `data` once per job. Parameters may be created here."""

    def forward(self, model: Model, step: Step) -> Tensor:
        """Return the scalar loss of the global batch, which must be equal on every rank.

        `step.distributed.all_gather_rows` concatenates per-example values over the ranks.
        """
        raise NotImplementedError


def build_objectives(model: Model, config: ObjectivesConfig) -> dict[str, tuple[float, Objective]]:
    """Return the weight and the module of each objective in `config` that applies to `model`, by name."""
    objectives = {}
    for name, spec in config.get_objectives().items():
        if not spec.weight:
            continue
        options = {key: value for key, value in spec.to_dict().items() if key != "weight"}
        objective = build_component("objective", options, trust_code=True)
        if not isinstance(objective, Objective):
            raise UserError(f"objectives.{name}.kind must be a subclass of {__name__}.Objective; got {spec.kind}.")
        if objective.needs is None or getattr(model, objective.needs) is not None:
            objectives[name] = spec.weight, objective
    if not objectives:
        raise UserError(
            "Nothing would be trained. Set objectives.NAME.weight above 0 for one of the model's objectives."
        )
    return objectives
