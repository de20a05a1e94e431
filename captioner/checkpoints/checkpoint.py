"""A model with everything that inference needs, stored as tensors and plain values. See docs/formats.md."""

import io
import os
import zipfile
from copy import deepcopy
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from captioner.bayes.snapshots import Snapshots
from captioner.checkpoints.export.files import CONFIG, NESTED_DIRECTORY, WEIGHTS, download_export, read_export
from captioner.checkpoints.frozen_weights import omit_frozen_weights, restore_frozen_weights
from captioner.checkpoints.migrations import migrate_checkpoint, rename_inherited_layers, rename_on_load
from captioner.checkpoints.pretrained_models import is_pretrained_model, read_pretrained_model
from captioner.checkpoints.validation import AllocationLimit, check_shapes, check_values, has_custom_components
from captioner.config.schema import DecodeConfig, TrainConfig
from captioner.decoding.decoder import CaptionDecoder
from captioner.decoding.lengths import inherit_length_limit
from captioner.errors import UserError
from captioner.generators.ensemble import Ensemble
from captioner.metrics.cider import DocumentFrequencies
from captioner.metrics.language import TrainingText
from captioner.model.assembly import CPU, build_model
from captioner.model.model import FineTunedWeights, Model
from captioner.registry import ComponentSpec, Spec
from captioner.storage.files import open_atomic
from captioner.structures import FeatureWidths
from captioner.text.vocabulary import Vocabulary
from captioner.vlm.generator import VlmGenerator

FORMAT = 2
BEST, LAST = "best.ckpt", "last.ckpt"


@dataclass
class Checkpoint:
    """The content of a checkpoint file or an export. Each field is stored under its own name.

    Attributes:
        config: The training config as it is stored. `settings` is its typed form.
        vocabulary: The mapping between words and token ids.
        extractor: The description of the feature extractor, with its weights pinned.
        widths: The widths of the extractor's features.
        trained_on: The identifiers of the training images.
        text: The word counts and hashes of the training captions.
        frequencies: The document frequencies of the training captions' n-grams of token ids.
        state_dict: The model's weights.
        global_step: The number of optimizer steps taken.
        training: The state that only resuming needs.
        snapshots: The generator's weights at several steps: posterior samples, or an ordinary optimizer's iterates.
    """

    config: dict[str, Any]
    vocabulary: Vocabulary
    extractor: dict[str, Any]
    widths: FeatureWidths
    trained_on: frozenset[str]
    text: TrainingText
    frequencies: DocumentFrequencies
    state_dict: dict[str, Tensor] = field(default_factory=dict)
    global_step: int = 0
    training: dict[str, Any] | None = None
    snapshots: Snapshots | None = None

    def __post_init__(self) -> None:
        self._settings_cache: tuple[dict[str, Any], TrainConfig] | None = None

    @property
    def settings(self) -> TrainConfig:
        """The validated `config`, cached until `config` changes. An invalid one raises UserError."""
        if self._settings_cache is None or self._settings_cache[0] != self.config:
            try:
                self._settings_cache = deepcopy(self.config), TrainConfig.from_saved(self.config)
            except (UserError, AttributeError, TypeError, ValueError) as error:
                raise UserError(f"The checkpoint's config is invalid. Use an unedited checkpoint. {error}") from error
        return self._settings_cache[1]

    def build_inference_model(self, trust_code: bool = False, device: torch.device = CPU) -> Model:
        """Return the model in eval mode. If there are `snapshots`, its generator is their ensemble.

        The model is on the CPU, and in the precision that suits `device`.
        """
        model = self.build_trainable_model(trust_code, device)
        # Rounding the merged weights to bf16 would lose much of an adapter's update.
        if isinstance(model.generator, VlmGenerator) and all(p.dtype == torch.float32 for p in model.parameters()):
            model.generator.merge_adapter()
        if self.snapshots and model.generator is not None:
            try:
                model.generator = Ensemble(self.snapshots.build_modules(model.generator))
            except ValueError as error:
                raise UserError(
                    "The checkpoint's snapshots do not fit its config. Use an unedited checkpoint."
                ) from error
        return model.eval()

    def build_trainable_model(self, trust_code: bool = False, device: torch.device = CPU) -> Model:
        """Return the model in eval mode with the weights of `state_dict`, from which training can continue."""
        model = self._build_untrained_model(trust_code, device)
        if has_custom_components(self.config):
            self.rename_inherited_layers(model)
            model.register_load_state_dict_pre_hook(rename_on_load)  # for the weight average, a copy of `model`
        backbone_weights = {
            name.removeprefix("backbone."): weight
            for name, weight in self.state_dict.items()
            if name.startswith("backbone.")
        }
        model.backbone = FineTunedWeights(backbone_weights) if backbone_weights else None
        try:
            model.load_state_dict(self.state_dict)
        except RuntimeError as error:
            check_shapes(model.state_dict(), self.state_dict)
            raise UserError(
                f"The checkpoint's weights cannot be loaded. Use an unedited checkpoint. {error}"
            ) from error
        return model.eval()

    def build_decoder(
        self,
        model: Model,
        decode: DecodeConfig | Spec | None = None,
        rerank: ComponentSpec | None = None,
        trust_code: bool = False,
    ) -> CaptionDecoder | None:
        """Return the decoder of `model.generator`, or None if there is no generator.

        `decode` and `rerank` default to this checkpoint's sections. An automatic `max_length` is this checkpoint's.
        """
        if model.generator is None:
            return None
        settings = self.settings
        return CaptionDecoder(
            inherit_length_limit(settings.decode if decode is None else decode, settings.decode),
            settings.rerank if rerank is None else rerank,
            model.generator,
            model.aligner,
            self.vocabulary,
            self.frequencies,
            trust_code,
        )

    def rename_inherited_layers(self, model: Model) -> None:
        """Complete the migration of the layers that the custom classes of `model` take from built-in ones."""
        self.state_dict = rename_inherited_layers(self.state_dict, model.state_dict().keys())
        if self.snapshots and model.generator is not None:
            weights = rename_inherited_layers(self.snapshots.weights, model.generator.state_dict().keys())
            self.snapshots = self.snapshots._replace(weights=weights)

    def to_plain(self) -> dict[str, Any]:
        """Return the content of the checkpoint file: only tensors and built-in types. Tensors are not copied."""
        keys, counts, image_count = self.frequencies
        return {
            **{stored_field.name: getattr(self, stored_field.name) for stored_field in fields(self)},
            "format_version": FORMAT,
            "vocabulary": self.vocabulary.to_serialized(),
            "text": self.text.serialized,
            "frequencies": [torch.from_numpy(keys), torch.from_numpy(counts), image_count],
            "snapshots": self.snapshots and self.snapshots._asdict(),
            "widths": list(self.widths),
            "trained_on": "\n".join(sorted(self.trained_on)),  # one string loads far faster than a list of strings
        }

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        # It is serialized in memory, because torch reports a full disk as an internal assertion failure.
        buffer = io.BytesIO()
        torch.save(omit_frozen_weights(self.to_plain()), buffer)
        with open_atomic(path) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def load(cls, run: Path) -> Self:
        """Load and migrate the checkpoint of `run`: a run directory, a checkpoint file, an export or a hub repository.

        A vision-language model in the format of transformers gives a checkpoint without trained weights.
        No code from the file is executed. A missing, damaged or newer file raises UserError.
        """
        path = resolve_checkpoint_path(run)
        if is_pretrained_model(path):
            content = read_pretrained_model(path, FORMAT)
        else:
            content = read_export(path) if path.name == CONFIG else _read_archive(path)
        version = content.pop("format_version", None) if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise UserError(f"{path} is not a captioner checkpoint. Pass a run directory, or a .ckpt file from one.")
        if version > FORMAT:
            raise UserError(f"{path} has format {version}; expected at most {FORMAT}. Upgrade captioner.")
        try:
            content = restore_frozen_weights(migrate_checkpoint(content, version))
            content["vocabulary"] = Vocabulary.from_serialized(content["vocabulary"])
            content["text"] = TrainingText.from_serialized(content["text"])
            keys, counts, image_count = content["frequencies"]
            content["frequencies"] = DocumentFrequencies(keys.numpy(), counts.numpy(), image_count)
            content["widths"] = FeatureWidths(*content["widths"])
            content["trained_on"] = frozenset(content["trained_on"].split())
            if content.get("snapshots"):
                content["snapshots"] = Snapshots(**content["snapshots"])
            checkpoint = cls(**content)
            tensors = [
                *checkpoint.state_dict.items(),
                *(checkpoint.snapshots.weights.items() if checkpoint.snapshots else ()),
            ]
            # A custom class may keep an additive attention mask in a buffer.
            check_values(tensors, path, allow_infinity=has_custom_components(checkpoint.config))
            return checkpoint
        except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise UserError(f"{path} is incomplete or has been edited ({error}). Restore it.") from error

    def _build_untrained_model(self, trust_code: bool, device: torch.device) -> Model:
        """Return the configured model with initial weights. Its size is limited by that of the stored weights."""
        settings = self.settings
        # Trusted code may hold networks outside its state dict, and a pretrained model's size is that of its own files.
        if has_custom_components(self.config) or settings.vlm is not None:
            return build_model(settings, self.vocabulary, self.widths, trust_code, device)
        try:
            with AllocationLimit(self.state_dict):
                return build_model(settings, self.vocabulary, self.widths, trust_code)
        except (ArithmeticError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UserError(
                f"The checkpoint's config describes no valid model ({reason}). Use an unedited checkpoint."
            ) from error


def resolve_checkpoint_path(run: Path) -> Path:
    """Return the file that `run` refers to: a run directory's best.ckpt, an export's config.json, or `run` itself.

    A hub repository is downloaded first.
    """
    run = run.expanduser()
    if not run.exists():
        if config_path := download_export(run):
            return config_path
        raise UserError(f"There is no run {run}. Pass a run directory, a checkpoint, an export or a hub repository.")
    if not run.is_dir():
        return run.with_name(CONFIG) if run.name == WEIGHTS else run
    for name in (BEST, f"{NESTED_DIRECTORY}/{CONFIG}", CONFIG):
        if (run / name).exists():
            return run / name
    if (run / LAST).exists():
        raise UserError(f"{run} has no {BEST}, as it has not been validated yet. Resume it, or pass {run / LAST}.")
    raise UserError(
        f"{run} is not a run directory: it has no {BEST}. Pass the directory that `captioner train` printed."
    )


def _read_archive(path: Path) -> Any:
    """Return the content of the `torch.save` archive at `path`, after verifying its sizes and checksums."""
    with path.open("rb") as file:
        try:
            # torch does not verify the archive's checksums, and would load corrupted weights without an error.
            archive = zipfile.ZipFile(file)
            if sum(entry.file_size for entry in archive.infolist()) > os.fstat(file.fileno()).st_size:
                raise zipfile.BadZipFile("The entries are larger than the file, but torch.save does not compress.")
            if corrupted_entry := archive.testzip():
                raise zipfile.BadZipFile(corrupted_entry)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a corrupted archive or pickle can raise nearly any exception
            raise UserError(
                f"{path} is damaged, or is not a checkpoint of tensors and plain values. "
                "Copy it again, or use the run's other checkpoint."
            ) from error
