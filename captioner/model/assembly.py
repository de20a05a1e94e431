"""Builds the `Model` that a config describes."""

import inspect
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from captioner.alignment.aligner import Aligner
from captioner.alignment.tower import TextTower
from captioner.boltzmann.base import BoltzmannMachine
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.model.model import Model
from captioner.model.vlm_assembly import build_vlm_model
from captioner.projections.linear import BoxProjection, RegionProjection
from captioner.registry import ComponentSpec, build_component, find_factory
from captioner.structures import FeatureWidths
from captioner.text.vocabulary import SubwordVocabulary, Vocabulary

if TYPE_CHECKING:
    from captioner.config.schema import TrainConfig

CPU = torch.device("cpu")
_ALIGNER_OPTIONS = ("scale", "normalise", "phrase_beta", "rank_prior", "area_prior")  # the others are the scorer's


def get_enabled_components(config: "TrainConfig") -> set[str]:
    """Return the names of the `Model` attributes that `config` enables.

    A component is disabled if any of its sections is absent or has `kind: none`. Raise `UserError` if all are.
    """
    sections_by_component = {
        "aligner": (config.encoder, config.alignment),
        "generator": (config.generator,),
        "describer": (config.describer,),
        "boltzmann_machine": (config.boltzmann,),
    }
    enabled_components = {
        name
        for name, sections in sections_by_component.items()
        if all(section is not None and section.kind != "none" for section in sections)
    }
    if not enabled_components:
        raise UserError(
            "The generator and the aligner are both disabled; got generator=none, "
            f"encoder={config.encoder.kind} and alignment={config.alignment.kind}. Enable one of them."
        )
    return enabled_components


def build_model(
    config: "TrainConfig",
    vocabulary: Vocabulary,
    widths: FeatureWidths,
    trust_code: bool = False,
    device: torch.device = CPU,
) -> Model:
    """Return the model of `config`, with random weights, for `vocabulary` and for features of `widths`.

    `trust_code` allows a `kind` that is an import path. A new run then calls `Model.initialize`. The model is on the
    CPU. `device`, on which it will run, selects the precision of a vision-language model's pretrained weights.
    """
    if config.vlm is not None:
        return build_vlm_model(config, device)
    enabled_components = get_enabled_components(config)
    builder = _ComponentBuilder(config, vocabulary, widths, trust_code)
    aligner = generator = describer = boltzmann_machine = None

    # The order of construction fixes the random draws, and so the initial weights that a seed gives.
    if "boltzmann_machine" in enabled_components:
        boltzmann_machine = builder.build_boltzmann_machine()
    embedding = builder.build_embedding(config.model.word_std)
    projection = builder.build_projection(boltzmann_machine)
    if "generator" in enabled_components:
        generator = builder.build_generator(config.generator, embedding, projection)
    if "aligner" in enabled_components:
        if not config.model.share:
            embedding = builder.build_embedding(config.model.aligner_word_std or config.model.word_std)
            projection = builder.build_projection(boltzmann_machine)
        aligner = builder.build_aligner(embedding, projection)
    if "describer" in enabled_components:
        describer = builder.build_describer(aligner)

    model = Model(aligner, generator, boltzmann_machine, describer)
    model.mean_features = torch.zeros(1 + bool(widths.box), max(widths))
    model.embeddings = builder.embeddings
    return model


class _ComponentBuilder:
    """Builds each component from its config section and the arguments that a config cannot hold."""

    def __init__(self, config: "TrainConfig", vocabulary: Vocabulary, widths: FeatureWidths, trust_code: bool) -> None:
        self.config, self.vocabulary, self.widths, self.trust_code = config, vocabulary, widths, trust_code
        self.embeddings: list[nn.Embedding] = []
        self._build_component = partial(build_component, trust_code=trust_code)

    def build_boltzmann_machine(self) -> BoltzmannMachine:
        assert self.config.boltzmann is not None
        return self._build_component(
            "boltzmann", self.config.boltzmann, vocabulary=self.vocabulary, feature_width=self.widths.whole
        )

    def build_embedding(self, std: float) -> nn.Embedding:
        embedding = nn.Embedding(len(self.vocabulary), self.config.model.word_width)
        nn.init.normal_(embedding.weight, std=std)
        self.embeddings.append(embedding.requires_grad_(not self.config.model.freeze_word_vectors))
        return embedding

    def build_projection(self, boltzmann_machine: BoltzmannMachine | None) -> RegionProjection:
        """Return the projection. It receives `boltzmann_machine` if its constructor has that parameter."""
        section, model_config = self.config.projection, self.config.model
        parameters = inspect.signature(find_factory("projection", section.kind, self.trust_code)).parameters
        optional_arguments: dict[str, Any] = {}
        if "boltzmann_machine" in parameters:
            optional_arguments["boltzmann_machine"] = boltzmann_machine
        return self._build_component(
            "projection",
            section,
            widths=self.widths,
            width=model_config.width,
            dropout=model_config.feature_dropout,
            standardise=model_config.standardise,
            context=model_config.context,
            **optional_arguments,
        )

    def build_generator(
        self, section: ComponentSpec, embedding: nn.Embedding, projection: RegionProjection
    ) -> Generator:
        return self._build_component(
            "generator", section, vocabulary=self.vocabulary, embedding=embedding, projection=projection
        )

    def build_aligner(self, embedding: nn.Embedding, projection: RegionProjection) -> Aligner:
        encoder = self._build_component("encoder", self.config.encoder, embedding=embedding, width=projection.width)
        if isinstance(encoder, TextTower) and isinstance(self.vocabulary, SubwordVocabulary):
            raise UserError(
                "A pretrained encoder and a pretrained generator tokenize differently; got "
                f"encoder={self.config.encoder.kind} and generator={self.config.generator.kind}. Keep one of them."
            )
        scorer_options = self.config.alignment.to_dict()
        aligner_options = {key: scorer_options.pop(key) for key in _ALIGNER_OPTIONS}
        loss = self._build_component("ranking_loss", self.config.ranking_loss)
        scorer = self._build_component("alignment", scorer_options)
        format_mask = self.vocabulary.build_format_mask()
        return Aligner(projection, encoder, scorer, loss, **aligner_options, format_mask=format_mask)

    def build_describer(self, aligner: Aligner | None) -> Generator:
        section, model_config = self.config.describer, self.config.model
        assert section is not None
        if aligner is None or not self.widths.box:
            raise UserError(
                f"A describer learns from the aligner's boxes; got encoder={self.config.encoder.kind}, "
                f"alignment={self.config.alignment.kind} and regions={self.config.regions.kind}. "
                "Keep the aligner, and choose regions with boxes."
            )
        projection = BoxProjection(
            self.widths.box, model_config.width, model_config.feature_dropout, model_config.standardise
        )
        return self.build_generator(section, self.build_embedding(model_config.word_std), projection)
