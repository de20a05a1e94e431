"""Assigns the trainable parameters to optimizers and parameter groups."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from captioner.config.fields import Component
from captioner.config.schema import TrainConfig
from captioner.errors import UserError
from captioner.model.model import Model
from captioner.registry import build_component, find_factory
from captioner.training.optim.samplers import SamplerContext

_PLACEHOLDER_CONTEXT = SamplerContext()
_OBJECTIVE_SEED_OFFSET = 2**33  # above the sampler seeds of the model's optimizers


def build_optimizers(
    model: Model,
    config: TrainConfig,
    sampler_context: SamplerContext = _PLACEHOLDER_CONTEXT,
    objective_parameters: Iterable[nn.Parameter] = (),
) -> list[Optimizer]:
    """Return up to three optimizers, in the order in which checkpoints store their states.

    The first trains `model`. With `aligner_optimizer`, the second takes the parameters that only the aligner uses. The
    last takes those of `objective_parameters` that are not the model's. `sampler_context` describes the training
    data to a posterior sampler; its default suffices only to validate the options.
    """
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    generators = [module for module in (model.generator, model.describer) if module is not None]
    generator_parameters = {parameter for module in generators for parameter in module.parameters()}
    backbone_parameters = set(model.backbone.parameters() if model.backbone is not None else ())
    if config.vlm is not None:  # all weights but the adapters' are pretrained
        backbone_parameters = {parameter for name, parameter in model.named_parameters() if "lora_" not in name}
    aligner_only = set(trainable) - generator_parameters - backbone_parameters
    if config.aligner_optimizer is None:
        aligner_only.clear()
    model_parameters, seed = set(model.parameters()), config.seed
    objective_only = [p for p in objective_parameters if p.requires_grad and p not in model_parameters]
    assignments = [
        (config.optimizer, [p for p in trainable if p not in aligner_only], 2 * seed),
        (config.aligner_optimizer, [p for p in trainable if p in aligner_only], 2 * seed + 1),
        (config.optimizer, objective_only, _OBJECTIVE_SEED_OFFSET + seed),
    ]
    return [
        _build_optimizer(spec, parameters, backbone_parameters, config, sampler_context._replace(seed=sampler_seed))
        for spec, parameters, sampler_seed in assignments
        if spec is not None and parameters
    ]


def _build_optimizer(
    spec: Component,
    parameters: list[nn.Parameter],
    backbone_parameters: set[nn.Parameter],
    config: TrainConfig,
    sampler_context: SamplerContext,
) -> Optimizer:
    """Return an optimizer without weight decay on biases, norms, or the backbone, which is pretrained."""
    head_parameters = [parameter for parameter in parameters if parameter not in backbone_parameters]
    groups = [
        {"params": [parameter for parameter in head_parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in head_parameters if parameter.ndim <= 1], "weight_decay": 0.0},
        {"params": [parameter for parameter in parameters if parameter in backbone_parameters], "weight_decay": 0.0},
    ]
    injected_arguments: dict[str, Any] = {"groups": groups}
    if "chain" in inspect.signature(find_factory("optimizer", spec.kind, trust_code=True)).parameters:
        likelihood = config.objectives.get_objectives().get("caption")
        if config.snapshots is None or likelihood is None or not likelihood.weight:
            raise UserError(
                f"The sampler '{spec.kind}' needs `snapshots` to keep its samples, and the caption objective as its "
                "likelihood. Keep both, or choose an ordinary optimizer."
            )
        injected_arguments["chain"] = sampler_context
    try:
        optimizer: Optimizer = build_component("optimizer", spec, trust_code=True, **injected_arguments)
    except ValueError as error:
        raise UserError(f"Wrong options for the optimizer '{spec.kind}': {error}.") from error
    optimizer.param_groups[-1]["lr"] *= config.finetune.lr_factor
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
    return optimizer
