"""The type, range and role of every config key.

`TrainConfig.from_dict` validates a composed config, `from_saved` one from a checkpoint of any release, and `to_dict`
returns the plain dictionary that checkpoints store.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from captioner.config.fields import (
    Component,
    Fraction,
    MaxLength,
    NonNegativeInt,
    NonNegativeNumber,
    Number,
    OpenSection,
    OptionalPath,
    PositiveInt,
    PositiveNumber,
    Probability,
    Role,
    Section,
)
from captioner.config.trainer_schema import Callbacks, Loggers, TrainerConfig
from captioner.config.vlm_schema import VlmConfig

RunName = Annotated[str, Field(pattern=r"^[^/]*$", description="text with no slash")]


class DataConfig(Component):
    """The reader of the images and captions."""

    root: OptionalPath = None
    file: OptionalPath = None
    images: OptionalPath = None
    exclude: OptionalPath = None
    image_column: Annotated[Any, Role.VERBATIM] = None
    caption_column: Annotated[Any, Role.VERBATIM] = None
    split_column: Annotated[Any, Role.VERBATIM] = None
    prompt_column: Annotated[Any, Role.VERBATIM] = None


class RegionsConfig(Component):
    """The proposer of each image's boxes."""

    file: Annotated[OptionalPath, Role.RUNTIME] = None
    weights: Annotated[OptionalPath, Role.RUNTIME] = None


class BackboneConfig(Component):
    """The network that computes image features, or the file that holds them."""

    file: Annotated[OptionalPath, Role.RUNTIME] = None


class NetworkConfig(Component):
    """A sentence encoder or a generator. `name` is a pretrained model's hub repository or directory."""

    name: Annotated[Any, Role.VERBATIM] = None
    hidden: PositiveInt | None = None


class AlignmentConfig(Component):
    """The image-sentence score, with the options of the aligner that holds it. `kind: none` has none of them."""

    normalise: bool | None = None
    scale: NonNegativeNumber | None = None
    phrase_beta: NonNegativeNumber | None = None
    rank_prior: NonNegativeNumber | None = None
    area_prior: Number | None = None


class DecodeConfig(Component):
    """The search for a caption."""

    max_length: MaxLength = None
    bf16: bool | None = None


class ModelConfig(Section):
    """The word embedding and the joint space, which the components share."""

    share: Annotated[bool, Role.INHERITED]
    width: Annotated[PositiveInt, Role.INHERITED]
    word_width: Annotated[PositiveInt, Role.INHERITED]
    word_std: Annotated[NonNegativeNumber, Role.INHERITED]
    aligner_word_std: Annotated[NonNegativeNumber | None, Role.INHERITED]
    word_vectors: OptionalPath
    freeze_word_vectors: Annotated[bool, Role.INHERITED]
    feature_dropout: Annotated[Probability, Role.INHERITED]
    standardise: Annotated[bool, Role.INHERITED]
    context: Annotated[bool, Role.INHERITED]


class VocabularyConfig(Section):
    """Which words of the training captions get a token."""

    min_count: Annotated[PositiveInt | None, Role.INHERITED]
    auto_min_count: Annotated[PositiveInt, Role.INHERITED] = 5
    cased: Annotated[bool | Literal["auto"], Role.INHERITED] = False


class ObjectiveConfig(Component):
    """One term of the loss, which a `weight` of 0 disables."""

    weight: NonNegativeNumber


class SelfCriticalConfig(ObjectiveConfig):
    """The self-critical objective."""

    max_length: MaxLength = None


class ObjectivesConfig(OpenSection):
    """The terms of the loss by name. They are computed in the config's order, which `get_objectives` keeps."""

    __pydantic_extra__: dict[str, ObjectiveConfig]

    self_critical: SelfCriticalConfig | None = None

    def get_objectives(self) -> dict[str, ObjectiveConfig]:
        """Return the objectives by name, in the config's order, including those with a `weight` of 0."""
        sections = {**self.__pydantic_extra__, "self_critical": self.self_critical}
        return {name: section for name in self._raw_values if (section := sections[name]) is not None}


class AveragingConfig(Section):
    """The exponential moving average of the weights."""

    decay: Fraction | None


class FinetuneConfig(Section):
    """The training of the backbone's last stages."""

    stages: Annotated[NonNegativeInt, Role.INHERITED]
    lr_factor: NonNegativeNumber


class AugmentationConfig(Section):
    """The random transforms of the training images, in a run that trains from pixels."""

    min_crop_area: Fraction
    color_jitter: Probability
    flip_probability: Probability


class LoaderConfig(Section):
    """The loading of training batches."""

    batch_size: PositiveInt
    workers: Annotated[NonNegativeInt, Role.RUNTIME]
    pin_memory: Annotated[bool, Role.RUNTIME]


class ScheduleConfig(Section):
    """The learning rate schedule: cosine, cyclical with `cycle_epochs`, or polynomial with `gamma`."""

    warmup_steps: NonNegativeInt
    final: NonNegativeNumber
    cycle_epochs: PositiveNumber | None = None
    gamma: PositiveNumber | None = None


class SnapshotsConfig(Section):
    """When the generator's weights are added to the ensemble."""

    burn_in: Annotated[float, Field(ge=0, lt=1, description="a number, 0 or more and under 1")]
    every_n_epochs: PositiveNumber
    budget_mb: PositiveNumber


class CheckpointConfig(Section):
    """The metric that selects best.ckpt, and the interval at which last.ckpt is saved."""

    monitor: str | None
    every_n_minutes: Annotated[NonNegativeNumber | None, Role.RUNTIME]
    every_n_steps: Annotated[PositiveInt | None, Role.RUNTIME]


class EarlyStoppingConfig(Section):
    """The number of validations without a new best score after which a run ends."""

    patience: PositiveInt | None


class TrainConfig(Section):
    """The config of `captioner train`, which a checkpoint stores."""

    name: Annotated[RunName | None, Role.RUNTIME]
    run_dir: Annotated[OptionalPath, Role.RUNTIME]
    seed: NonNegativeInt
    init_from: OptionalPath

    data: Annotated[DataConfig, Role.FINGERPRINTED]
    vocabulary: VocabularyConfig
    loader: LoaderConfig

    model: ModelConfig
    regions: Annotated[RegionsConfig, Role.INHERITED]
    backbone: Annotated[BackboneConfig, Role.INHERITED]
    projection: Annotated[Component, Role.INHERITED]
    encoder: Annotated[NetworkConfig, Role.INHERITED]
    alignment: Annotated[AlignmentConfig, Role.INHERITED]
    ranking_loss: Annotated[Component, Role.INHERITED]
    generator: Annotated[NetworkConfig, Role.INHERITED]
    describer: Annotated[NetworkConfig | None, Role.INHERITED] = None
    vlm: Annotated[VlmConfig | None, Role.INHERITED] = None
    boltzmann: Annotated[Component | None, Role.INHERITED] = None

    objectives: ObjectivesConfig
    optimizer: Component
    aligner_optimizer: Component | None = None
    schedule: ScheduleConfig
    averaging: AveragingConfig
    snapshots: SnapshotsConfig | None = None
    finetune: FinetuneConfig
    augmentation: AugmentationConfig | None = None

    decode: DecodeConfig
    region_decode: DecodeConfig
    rerank: Component

    checkpoint: CheckpointConfig
    early_stopping: EarlyStoppingConfig
    trainer: TrainerConfig
    callbacks: Callbacks = None
    logger: Loggers = None

    @model_validator(mode="after")
    def _reject_vlm_conflicts(self) -> Self:
        """A vision-language model is the backbone and the generator at once, and no other component can use it."""
        if self.vlm is None:
            if "vlm" in (self.generator.kind, self.backbone.kind):
                raise ValueError("A generator or backbone of kind vlm needs the vlm section. Set experiment=vlm.")
            return self
        conflicts = {
            "generator": self.generator.to_dict() != {"kind": "vlm"},
            "backbone": self.backbone.to_dict() != {"kind": "vlm"},
            "regions": self.regions.kind != "whole",
            "encoder or alignment": {self.encoder.kind, self.alignment.kind} != {"none"},
            "describer": self.describer is not None,
            "boltzmann": self.boltzmann is not None and self.boltzmann.kind != "none",
            "snapshots": self.snapshots is not None,
            "finetune.stages (set vlm.train_vision=true)": self.finetune.stages > 0,
            "model.word_vectors": self.model.word_vectors is not None,
        }
        if names := [name for name, is_set in conflicts.items() if is_set]:
            raise ValueError(
                f"vlm.name={self.vlm.name} replaces the other components. Set experiment=vlm, and do not choose: "
                f"{', '.join(names)}."
            )
        return self

    @classmethod
    def upgrade_dict(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """Upgrade `config` as any section is. Deleting a component's group was once a way to disable it."""
        upgraded = super().upgrade_dict(config)
        for name in ("encoder", "alignment", "generator"):
            upgraded[name] = {"kind": "none"} | (upgraded.get(name) or {})
        if "kind" not in (upgraded.get("describer") or {}):
            upgraded.pop("describer", None)
        return upgraded


class EvaluateLoaderConfig(Section):
    """The loader's keys that `trainer=gpu` and `trainer=ddp` set, and that evaluation does not need."""

    workers: NonNegativeInt | None = None
    pin_memory: bool | None = None


class EvaluateConfig(Section):
    """The config of `captioner evaluate`."""

    split: Literal["train", "val", "test", "server"]
    out: OptionalPath
    overwrite: bool
    meteor: bool
    rank_by: Literal["alignment", "machine", "perplexity"] | None
    limit: PositiveInt | None
    prompt: Annotated[str | None, Role.VERBATIM] = None

    data: DataConfig
    decode: DecodeConfig
    rerank: Component
    trainer: TrainerConfig
    loader: EvaluateLoaderConfig | None = None


SCHEMAS: dict[str, type[Section]] = {"train": TrainConfig, "evaluate": EvaluateConfig}
