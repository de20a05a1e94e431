"""The in-memory state of a training job: its construction, and its conversion to checkpoints."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config.schema import TrainConfig
from captioner.config.trainer_schema import TrainerConfig
from captioner.data.corpus import Corpus
from captioner.data.image_split import Split
from captioner.data.prompted_split import encode_split, open_feature_source
from captioner.errors import UserError
from captioner.evaluation.evaluator import Evaluator
from captioner.inference.matching import IMAGE_CHUNK_SIZE
from captioner.model.model import Model
from captioner.model.vlm_assembly import pin_vlm_revision
from captioner.runtime.distributed import DistributedContext
from captioner.training.batch_schedule import BatchSchedule, apply_limit
from captioner.training.fine_tuning import BackboneFineTuner, FineTunedFeatures
from captioner.training.initialization.inheritance import load_source_run
from captioner.training.initialization.new_run import (
    build_extractor,
    create_base_checkpoint,
    initialize_model,
    initialize_vlm,
    restore_base_checkpoint,
    validate_components,
)
from captioner.training.objectives import build_objectives
from captioner.training.optim.assembly import build_optimizers
from captioner.training.optim.averaging import ExponentialMovingAverage
from captioner.training.optim.samplers import SamplerContext
from captioner.training.optim.schedule import LearningRateSchedule
from captioner.training.run.progress import Progress
from captioner.training.sharding import (
    FSDP,
    ReplicatedContext,
    gather_shards,
    load_optimizer_state,
    shard_like,
    shard_models,
)
from captioner.training.snapshot_schedule import SnapshotSchedule
from captioner.vision.augmentation import Augmentation

log = logging.getLogger(__name__)


def select_validation_split(
    corpus: Corpus, trained_on: set[str] | frozenset[str], trainer: TrainerConfig
) -> Split | None:
    """Return the validation images that are not in `trained_on`, or None if validation is disabled."""
    limit = trainer.limit_val_batches
    if limit == 0:
        return None
    split = Split.from_corpus(corpus, "val", trained_on)
    return split.take_first(apply_limit(len(split), limit * IMAGE_CHUNK_SIZE if isinstance(limit, int) else limit))


class TrainingState:
    """The model, objectives, optimizers and data of a run, restored from `last_checkpoint` if there is one.

    `base_checkpoint` holds everything that checkpoints store besides the weights and the training state.
    """

    def __init__(
        self,
        config: TrainConfig,
        corpus: Corpus,
        train_split: Split,
        validation_split: Split | None,
        last_checkpoint: Checkpoint | None,
        batch_schedule: BatchSchedule,
        progress: Progress,
        distributed: DistributedContext,
    ) -> None:
        self.config = config
        self.batch_schedule = batch_schedule
        self.progress = progress
        self.distributed = distributed
        self.lr_schedule = LearningRateSchedule(batch_schedule, **config.schedule.to_dict())
        with distributed.synchronize_errors():
            config = pin_vlm_revision(config, last_checkpoint.settings if last_checkpoint else None)
            source = None if last_checkpoint else load_source_run(config)
            extractor = build_extractor(config, train_split, last_checkpoint, source, distributed.device)
            if last_checkpoint:
                base = restore_base_checkpoint(last_checkpoint, config)
            else:
                base = create_base_checkpoint(config, train_split, extractor, source)
            self.config = config = base.settings  # in which each `max_length: auto` is an integer
            # A vision-language model does not depend on the features, and is too large to build twice.
            vlm = initialize_vlm(base, last_checkpoint or source, distributed.device) if config.vlm else None
            validate_components(base, vlm)
            # A checkpoint of format 1 lacks the perceptual hashes.
            base = replace(base, trained_on=base.trained_on | train_split.identifiers)
            if base.trained_on != train_split.identifiers:  # the `init_from` run was trained on further images
                validation_split = select_validation_split(corpus, base.trained_on, config.trainer)
        log.info("%s: %d training images, %d words.", corpus.name, len(train_split), len(base.vocabulary.words))
        if validation_split and validation_split.excluded_count:
            log.info("Validation leaves out %d photos that the model trains on.", validation_split.excluded_count)

        image_files = train_split.files | (validation_split.files if validation_split else {})
        store = open_feature_source(extractor, image_files, distributed)
        self.base_checkpoint = replace(base, widths=store.widths)
        self.data = encode_split(train_split, base.vocabulary, store, extractor)
        self.fine_tuner = None
        if config.finetune.stages:
            self.fine_tuner = BackboneFineTuner(
                extractor.backbone, distributed.device, Augmentation.from_config(config)
            )
        with distributed.synchronize_errors():
            if vlm is not None:
                self.model = vlm
            elif last_checkpoint:
                self.model = self.base_checkpoint.build_trainable_model(trust_code=True)
            else:
                self.model = initialize_model(self.base_checkpoint, self.data, source, self.fine_tuner)
        self.is_sharded = config.trainer.strategy == FSDP
        self._place_model()
        self.snapshot_schedule = self._build_snapshot_schedule()
        self._prepare_objectives()
        self.optimizers = build_optimizers(
            self.model, config, self._build_sampler_context(), self.objective_modules.parameters()
        )
        # The Trainer owns the callbacks and the gradient scaler, so `CheckpointCallback` exchanges their states.
        self.trainer_state: dict[str, Any] = {"callbacks": {}, "precision": {}}
        if last_checkpoint and last_checkpoint.training:
            self._restore_training_state(last_checkpoint.training)

        self._validation_data = self._fine_tuned_features = None
        if validation_split:
            if self.fine_tuner:
                self._fine_tuned_features = FineTunedFeatures(
                    self.fine_tuner, self.validated_model, validation_split, store, distributed.device
                )
            features = self._fine_tuned_features or store
            self._validation_data = encode_split(validation_split, base.vocabulary, features, extractor)

    def _place_model(self) -> None:
        """Create the weight average, and put it and the model on the device: whole, or as this rank's shards."""
        if not self.is_sharded:
            self.model.to(self.distributed.device)
        decay = self.config.averaging.decay
        self.average = ExponentialMovingAverage(self.model, decay) if decay else None
        self.model.train()
        if self.is_sharded:
            shard_models([self.model, *([self.average.model] if self.average else [])], self.distributed)
            if self.average:
                self.average.follow_model(self.model)

    def _build_snapshot_schedule(self) -> SnapshotSchedule | None:
        if self.config.snapshots is None or self.model.generator is None:
            return None
        snapshot_schedule = SnapshotSchedule(self.batch_schedule, self.model.generator, self.config.snapshots)
        if steps := snapshot_schedule.steps:
            log.info("Keeping %d snapshots: one every %d steps, from step %d.", len(steps), steps.step, steps.start)
        else:
            log.warning("No snapshot falls after burn-in. Train for longer, or lower snapshots.every_n_epochs.")
        return snapshot_schedule

    def _build_sampler_context(self) -> SamplerContext:
        token_count, schedule = len(self.data.tokens), self.batch_schedule
        batch_token_count = token_count * schedule.batch_size * schedule.batches_per_step / schedule.image_count
        burn_in_steps = self.snapshot_schedule.burn_in_steps if self.snapshot_schedule else 0
        return SamplerContext(token_count, batch_token_count, burn_in_steps)

    def _prepare_objectives(self) -> None:
        torch.manual_seed(self.config.seed + 2**32)  # a stream distinct from the model's initialization
        self.objectives = build_objectives(self.model, self.config.objectives)
        self.objective_modules = nn.ModuleList(objective for _, objective in self.objectives.values())
        for _, objective in self.objectives.values():
            objective.prepare(self.model, self.data)
        self.objective_modules.to(self.distributed.device)

    def _restore_training_state(self, training: dict[str, Any]) -> None:
        # A checkpoint without objective parameters has no state for their optimizer, which is the last.
        for optimizer, state_dict in zip(self.optimizers, training["optimizers"], strict=False):
            load_optimizer_state(optimizer, state_dict)
        if self.average:
            current = self.average.model.state_dict()
            weights = {name: shard_like(weight, current.get(name)) for name, weight in training["average"].items()}
            self.average.model.load_state_dict(weights)
        for name, state_dict in training.get("objectives", {}).items():
            try:
                self.objectives[name][1].load_state_dict(state_dict)
            except RuntimeError as error:
                raise UserError(
                    f"The class of objectives.{name} has changed since the run was saved. {error}"
                ) from error
        self.trainer_state = {key: training.get(key, {}) for key in self.trainer_state}

    @property
    def epoch(self) -> float:
        """The number of completed passes over the training split."""
        return self.progress.step / self.batch_schedule.steps_per_epoch

    @property
    def is_burning_in(self) -> bool:
        """Whether the first snapshot is still to come. Until then no score counts as the best or as stale."""
        return bool(self.snapshot_schedule and self.snapshot_schedule.steps and not self.base_checkpoint.snapshots)

    @property
    def is_validation_due(self) -> bool:
        return self.progress.is_validation_due(self.batch_schedule)

    @property
    def is_finished(self) -> bool:
        return self.progress.is_finished(self.batch_schedule, self.config.early_stopping)

    @property
    def validated_model(self) -> Model:
        """The weight average if there is one, and otherwise the model. Snapshots replace its generator."""
        return self.average.model if self.average else self.model

    def build_evaluator(self) -> Evaluator | None:
        """Return the evaluator of `build_inference_checkpoint`'s model, or None without a validation split."""
        if self._validation_data is None:
            return None
        if self._fine_tuned_features:
            self._fine_tuned_features.clear_cache()
        model = self.validated_model.eval()
        if self.base_checkpoint.snapshots:
            model = self.build_inference_checkpoint().build_inference_model(trust_code=True).to(self.distributed.device)
        decoder = self.base_checkpoint.build_decoder(model, self.config.decode, self.config.rerank, trust_code=True)
        distributed = ReplicatedContext(**vars(self.distributed)) if self.is_sharded else self.distributed
        return Evaluator(model, decoder, self._validation_data, distributed)

    def build_inference_checkpoint(self) -> Checkpoint:
        """Return the validated weights without training state, as in `best.ckpt`."""
        return replace(
            self.base_checkpoint,
            state_dict=self._gather(self.validated_model.state_dict()),
            global_step=self.progress.step,
        )

    def build_resume_checkpoint(self, fingerprint: str) -> Checkpoint:
        """Return the content of `last.ckpt`. `fingerprint` identifies the training and validation data."""
        training = {
            "fingerprint": fingerprint,
            "progress": vars(self.progress),
            "optimizers": [self._gather(optimizer.state_dict()) for optimizer in self.optimizers],
            "average": self._gather(self.average.model.state_dict()) if self.average else None,
            "objectives": {name: objective.state_dict() for name, (_, objective) in self.objectives.items()},
            **self.trainer_state,
        }
        return replace(
            self.base_checkpoint,
            state_dict=self._gather(self.model.state_dict()),
            global_step=self.progress.step,
            training=training,
        )

    def _gather(self, state_dict: dict[str, Any]) -> Any:
        return gather_shards(state_dict) if self.is_sharded else state_dict

    def require_finite(self, is_finite: bool) -> None:
        """Raise the `UserError` of a diverged run unless `is_finite`."""
        if not is_finite:
            raise UserError(
                f"Training has diverged by step {self.progress.step}; the saved checkpoints are from before that. "
                "Start a run with a lower optimizer.lr or trainer.gradient_clip_val."
            )
