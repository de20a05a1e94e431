import pytest
import torch

from captioner.config.composition import compose
from captioner.errors import UserError
from captioner.model.assembly import build_model, get_enabled_components
from captioner.structures import FeatureWidths
from captioner.text.vocabulary import SubwordVocabulary, Vocabulary
from captioner.training.snapshot_schedule import validate_snapshot_config
from tests.runs import (
    WIDTHS,
    build_tiny_model,
    create_language_model,
    create_text_tower,
    create_vlm,
    list_options,
    list_scene_words,
    make_random_batch,
)

COMPONENT_NAMES = ("aligner", "generator", "describer", "boltzmann_machine")


@pytest.mark.parametrize("share", [True, False])
def test_the_aligner_and_the_generator_share_their_input_layers_by_default(share):
    model = build_tiny_model(*([] if share else ["model.share=false"]))
    assert (model.aligner.projection is model.generator.projection) == share
    assert (model.aligner.encoder.embedding is model.generator.embedding) == share


@pytest.mark.parametrize("override", ["alignment=none", "encoder=none", "alignment=null", "generator=none"])
def test_the_aligner_or_the_generator_can_be_disabled(override):
    model = build_tiny_model(override)
    assert (model.generator is None) == (override == "generator=none")
    assert (model.aligner is None) == (override != "generator=none")


def test_disabling_every_component_is_rejected():
    with pytest.raises(UserError, match="both disabled"):
        build_tiny_model("alignment=none", "generator=none")


def test_a_describer_without_an_aligner_is_rejected():
    with pytest.raises(UserError, match=r"A describer learns from the aligner's boxes; got .*alignment=none"):
        build_tiny_model("generator@describer=lstm", "alignment=none")


def test_the_whole_image_and_the_boxes_are_standardized_separately():
    projection, regions = build_tiny_model().aligner.projection, make_random_batch(image_count=200).regions
    projection.fit(regions)
    expected = projection(regions)
    regions.features[:, 0, : WIDTHS.whole] = regions.features[:, 0, : WIDTHS.whole] * 8 + 4
    projection.fit(regions)
    torch.testing.assert_close(projection(regions), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", list_options("experiment"))
def test_every_experiment_builds_its_enabled_components(name):
    config = compose("train", [f"experiment={name}", "data=scenes", "init_from=run"])
    vocabulary = Vocabulary(list_scene_words())
    if config.encoder.kind == "pretrained":
        encoder = config.encoder.replace(name=str(create_text_tower()))
        config = config.replace(encoder=encoder, model=config.model.replace(width=32))  # the tiny tower's width
    if config.vlm is not None:
        config = config.replace(vlm=config.vlm.replace(name=str(create_vlm()), resolution=None))
    if config.generator.kind == "pretrained_lm":
        vocabulary = SubwordVocabulary.from_pretrained(create_language_model(vocabulary.words))

    model = build_model(config, vocabulary, FeatureWidths(config.model.width, config.model.width))
    components = {name: getattr(model, name) for name in COMPONENT_NAMES if getattr(model, name) is not None}
    assert components.keys() == get_enabled_components(config)
    assert all(list(component.parameters()) for component in components.values())
    if config.snapshots is not None:
        validate_snapshot_config(config)
