"""The schema of the sections that configure Lightning: `trainer`, `callbacks` and `logger`."""

from typing import Annotated, Literal

from pydantic import Field

from captioner.config.fields import (
    Fraction,
    Limit,
    NonNegativeInt,
    NonNegativeNumber,
    OpenSection,
    PositiveInt,
    Probability,
    Role,
    Section,
)

DeviceIndices = Annotated[list[NonNegativeInt], Field(min_length=1, description="a list of GPU indices")]
Precision = Literal["auto", "bf16-mixed", "bf16", "16-mixed", "16", 16, "32-true", "32", 32]
Flag = bool | Literal[0, 1]


class TrainerConfig(Section):
    """The hardware, length and optimization loop of a run. Most keys are those of Lightning's `Trainer`."""

    accelerator: Annotated[Literal["auto", "cpu", "gpu", "cuda"], Role.RUNTIME]
    devices: Annotated[PositiveInt | Literal["auto", -1] | DeviceIndices, Role.RUNTIME]
    num_nodes: Annotated[PositiveInt, Role.RUNTIME]
    strategy: Annotated[str, Role.RUNTIME]
    precision: Annotated[Precision, Role.RUNTIME]
    deterministic: Annotated[bool | Literal["warn"] | None, Role.RUNTIME]
    compile: Annotated[bool, Role.RUNTIME]
    cuda_graphs: Annotated[bool, Role.RUNTIME] = False

    max_epochs: Annotated[Limit | Literal["auto"] | None, Role.LENGTH]
    max_steps: Annotated[Limit | None, Role.LENGTH]
    auto_epochs: Annotated[PositiveInt | None, Role.LENGTH] = None  # absent from runs of checkpoint format 1
    min_steps: Annotated[NonNegativeInt | None, Role.LENGTH] = 400
    max_time: Annotated[str | dict[str, float] | None, Role.RUNTIME]
    fast_dev_run: bool | NonNegativeInt
    limit_train_batches: Annotated[PositiveInt | Fraction | None, Role.COUNT_OR_FRACTION]
    limit_val_batches: Annotated[NonNegativeInt | Probability | None, Role.COUNT_OR_FRACTION]
    val_check_interval: Annotated[PositiveInt | Fraction | None, Role.COUNT_OR_FRACTION]
    check_val_every_n_epoch: PositiveInt

    accumulate_grad_batches: PositiveInt
    gradient_clip_val: NonNegativeNumber | None
    gradient_clip_algorithm: Literal["norm", "value"]

    log_every_n_steps: Annotated[PositiveInt, Role.RUNTIME]
    enable_progress_bar: Annotated[Flag, Role.RUNTIME]
    enable_model_summary: Annotated[Flag, Role.RUNTIME]
    detect_anomaly: Annotated[Flag, Role.RUNTIME]
    profiler: Annotated[str | None, Role.RUNTIME]


class CallbacksConfig(OpenSection):
    """Lightning callbacks by name. Each is null, or a `kind` with its constructor's options."""


class LoggerConfig(OpenSection):
    """One Lightning logger, as a `kind` with its constructor's options, or several by name."""


Callbacks = Annotated[CallbacksConfig | None, Role.RUNTIME]
Loggers = Annotated[LoggerConfig | None, Role.RUNTIME]
