"""Builds the base checkpoint of a run, and the initial weights of a new one.

The base checkpoint holds everything that training does not change: the config, the vocabulary, the extractor's
description and the statistics of the training captions.
"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config.schema import TrainConfig
from captioner.data.batching import EncodedSplit
from captioner.data.image_split import Split
from captioner.data.readers.columns import NO_COLUMN
from captioner.decoding.lengths import inherit_length_limits
from captioner.errors import UserError
from captioner.generators.pretrained_lm import PretrainedLM, pin_base_model, unpin_base_model
from captioner.metrics.cider import CiderD
from captioner.metrics.language import TrainingText
from captioner.metrics.references import References
from captioner.model.assembly import build_model
from captioner.model.model import Model
from captioner.structures import FeatureWidths
from captioner.text.vocabulary import SubwordVocabulary, Vocabulary, remove_special_tokens
from captioner.text.word_vectors import read_word_vectors
from captioner.training.fine_tuning import BackboneFineTuner
from captioner.training.initialization.inheritance import inherit_weights
from captioner.training.initialization.vocabulary import build_vocabulary, derive_length_limits
from captioner.training.objectives import build_objectives
from captioner.training.optim.assembly import build_optimizers
from captioner.vision.extractor import Extractor, describe_extractor, relocate_files
from captioner.vision.vlm_extractor import VlmExtractor

_MAX_DOCUMENT_FREQUENCY_IMAGES = 10_000  # from which CIDEr-D's n-gram weights are estimated

log = logging.getLogger(__name__)


def resolve_extractor_description(
    config: TrainConfig, last: Checkpoint | None, source: Checkpoint | None
) -> dict[str, Any]:
    """Return the description of the extractor of `config`, pinned to the pretrained weights of an earlier run.

    `last`, the checkpoint being resumed, pins the proposer and the backbone. `source`, the `init_from` checkpoint, pins
    only the backbone. Each `kind` comes from `config`, so that a checkpoint never chooses which code is imported.
    """
    requested = describe_extractor(config)
    pinned = last.extractor if last else {"backbone": source.extractor["backbone"]} if source else {}
    description = {group: {**(pinned.get(group) or spec), "kind": spec["kind"]} for group, spec in requested.items()}
    return relocate_files(description, requested)


def create_base_checkpoint(
    config: TrainConfig, train: Split, extractor: Extractor, source: Checkpoint | None
) -> Checkpoint:
    """Return the checkpoint of a new run on `train`, without weights or feature widths.

    Its config has no `max_length: auto`. Its training images and text include those of `source`, the `init_from` run.
    """
    vocabulary = build_vocabulary(config, train.captions, source)
    if isinstance(vocabulary, SubwordVocabulary):
        if config.generator.kind != "pretrained_lm" or config.generator.get_option("frozen") is not True:
            vocabulary = unpin_base_model(vocabulary)
        elif source is None:
            vocabulary = pin_base_model(vocabulary, config.generator.name)
    text, identifiers = TrainingText.from_captions(train.words), frozenset(train.identifiers)
    sample = train.words_by_image[:: math.ceil(len(train) / _MAX_DOCUMENT_FREQUENCY_IMAGES)]
    references = References(
        sample
        if vocabulary.scores_words
        else [[remove_special_tokens(vocabulary.encode(words)) for words in image] for image in sample]
    )
    return Checkpoint(
        derive_length_limits(config, vocabulary, train.captions, source).to_dict(),
        vocabulary,
        extractor.description,
        FeatureWidths(1, 1),
        trained_on=identifiers | source.trained_on if source else identifiers,
        text=text | source.text if source else text,
        frequencies=CiderD(references).compute_document_frequencies(),
    )


def restore_base_checkpoint(last: Checkpoint, config: TrainConfig) -> Checkpoint:
    """Return `last` without its training state, and with `config`, in which `max_length: auto` is the stored limit."""
    return replace(last, config=inherit_length_limits(config, last.settings).to_dict(), training=None)


def build_extractor(
    config: TrainConfig, train: Split, last: Checkpoint | None, source: Checkpoint | None, device: torch.device
) -> Extractor:
    """Return the extractor of a run on `train`. `last` and `source` are as in `resolve_extractor_description`."""
    if config.vlm is not None:
        return VlmExtractor(config.vlm, device)
    if config.data.prompt_column not in (None, NO_COLUMN):
        raise UserError(f"Only experiment=vlm reads prompts; got data.prompt_column={config.data.prompt_column}.")
    description = resolve_extractor_description(config, last, source)
    return Extractor(description, device, trust_code=True, training_images=[example.path for example in train.examples])


def initialize_vlm(base: Checkpoint, source: Checkpoint | None, device: torch.device) -> Model:
    """Return the vision-language model of `base`, for `device`, with the trained weights of `source` or new ones."""
    if source is not None and source.settings.vlm is not None and source.settings.vlm.kind != "none":
        return replace(base, state_dict=source.state_dict).build_trainable_model(device=device)
    torch.manual_seed(base.settings.seed)
    return build_model(base.settings, base.vocabulary, base.widths, device=device)


def validate_components(base: Checkpoint, model: Model | None = None) -> None:
    """Build every component of `base` once, so that an invalid option raises `UserError` before feature extraction.

    `model` is the model of `base`, if it has been built.
    """
    config = base.settings
    model = model or build_model(config, base.vocabulary, base.widths, trust_code=True)
    if isinstance(model.generator, PretrainedLM):
        model.generator.validate_architecture()
    build_optimizers(model, config)
    build_objectives(model, config.objectives)
    base.build_decoder(model, trust_code=True)


def initialize_model(
    base: Checkpoint, data: EncodedSplit, source: Checkpoint | None, fine_tuner: BackboneFineTuner | None
) -> Model:
    """Return the model of `base` with its initial weights, which depend only on the seed and the training `data`.

    `fine_tuner` supplies the backbone stages to train, and the weights of `source`, the `init_from` run, replace the
    initial ones last.
    """
    config = base.settings
    torch.manual_seed(config.seed)
    model = build_model(config, base.vocabulary, base.widths, trust_code=True)
    if config.model.word_vectors:  # first, because a generator may derive its initial weights from the embedding
        _load_word_vectors(model.embeddings, base.vocabulary, Path(config.model.word_vectors))
    model.initialize(data)
    if fine_tuner is not None:
        model.backbone = fine_tuner.select_last_stages(config.finetune.stages)
    if source is not None:
        inherit_weights(model, base, source)
    return model


def _load_word_vectors(embeddings: list[nn.Embedding], vocabulary: Vocabulary, path: Path) -> None:
    """Copy the vectors in `path` into `embeddings`. A word that the file lacks keeps its random vector.

    One factor scales all the vectors, so that their root mean square is the standard deviation of the random ones.
    """
    vectors_by_word = read_word_vectors(path, vocabulary.words, embeddings[0].embedding_dim)
    log.info("%s has vectors for %d of the %d words.", path.name, len(vectors_by_word), len(vocabulary.words))
    vectors = torch.stack([torch.from_numpy(vector) for vector in vectors_by_word.values()])
    token_ids = vocabulary.encode(list(vectors_by_word))[:-1]  # without the end token
    for weight in (embedding.weight.data for embedding in embeddings):
        weight[token_ids] = vectors * (weight.std() / vectors.square().mean().sqrt())
