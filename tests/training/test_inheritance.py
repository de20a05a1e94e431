"""`init_from` extends the source run's vocabulary, and keeps what it has learned."""

import json

import pytest
import torch

from captioner import Captioner
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.config.composition import compose
from captioner.errors import UserError
from captioner.model.assembly import build_model
from captioner.text.vocabulary import Vocabulary
from captioner.training.initialization.inheritance import inherit_weights, load_source_run
from tests.runs import TINY, WIDTHS, list_options, make_random_batch, run_training, write_table

SOURCE_WORDS = [f"w{index}" for index in range(8)]
BOLTZMANN_OVERRIDES = "boltzmann.hidden=8 boltzmann.joint=8"
VARIANTS = [
    *(f"generator={name}" for name in list_options("generator") if name != "pretrained_lm"),
    *(f"encoder={name} model.share=false" for name in list_options("encoder") if name != "pretrained"),
    "generator=lstm generator.tie=false",
    "generator@describer=gru",
    f"boltzmann=dbm {BOLTZMANN_OVERRIDES}",
    f"boltzmann=dbn {BOLTZMANN_OVERRIDES} projection=joint",
]


def build_checkpoint(overrides, words, seed):
    """Return a model with random weights, and its checkpoint."""
    config, vocabulary = compose("train", [*TINY, *overrides.split()]), Vocabulary(words)
    torch.manual_seed(seed)
    model = build_model(config, vocabulary, WIDTHS).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model, Checkpoint(config.to_dict(), vocabulary, {}, WIDTHS, frozenset(), None, None, model.state_dict())


@pytest.mark.parametrize("variant", VARIANTS)
def test_source_words_keep_their_weights(variant):
    source_model, source = build_checkpoint(variant, SOURCE_WORDS, 0)
    model, base = build_checkpoint(variant, [*SOURCE_WORDS, "zebrafinch", "the", "xylophone"], 1)
    inherit_weights(model, base, source)
    for name, expected in source.state_dict.items():
        actual = model.state_dict()[name][tuple(map(slice, expected.shape))]
        if name.endswith("word_count_units.frequencies"):
            assert model.state_dict()[name].sum() == pytest.approx(1)
            torch.testing.assert_close(actual / actual.sum(), expected)
        else:
            assert torch.equal(actual, expected), name
    batch = make_random_batch()
    logits = model.generator(*batch)
    assert logits.shape[1] == len(base.vocabulary)
    if "joint" not in variant.split("=")[-1]:  # there the new words take part in the machine's inference
        torch.testing.assert_close(logits[:, : len(source.vocabulary)], source_model.generator(*batch))


def test_new_words_are_improbable_in_a_generator_that_cross_entropy_does_not_train():
    source = build_checkpoint("", SOURCE_WORDS, 0)[1]
    model, base = build_checkpoint("objectives.caption.weight=0", [*SOURCE_WORDS, "zebrafinch"], 1)
    model.generator.output_projection.bias.data[-1] = 5
    inherit_weights(model, base, source)
    assert model.generator.output_projection.bias[-1] == source.state_dict["generator.output_projection.bias"][4:].min()


@pytest.mark.parametrize(
    ("source_overrides", "overrides", "message"),
    [
        ("model.word_width=35", "model.word_width=36", "embedding.weight"),  # as much wider as the vocabulary is longer
        ("generator=gru generator.tie=false", "generator=gru", "tied or shared here"),
        ("model.share=false", "", "tied or shared here"),
    ],
)
def test_weights_that_do_not_fit_are_rejected(source_overrides, overrides, message):
    model, base = build_checkpoint(overrides, [*SOURCE_WORDS, "zebrafinch"], 1)
    with pytest.raises(UserError, match=message):
        inherit_weights(model, base, build_checkpoint(source_overrides, SOURCE_WORDS, 0)[1])


@pytest.mark.parametrize(
    ("shared", "override"),
    [
        (f"boltzmann=dbm {BOLTZMANN_OVERRIDES}", "boltzmann.activity=0.5"),
        ("generator=transformer", "generator.heads=2"),
    ],
)
def test_an_option_that_changes_the_meaning_of_the_weights_is_rejected(shared, override, monkeypatch):
    source = build_checkpoint(shared, SOURCE_WORDS, 0)[1]
    config = build_checkpoint(f"{shared} {override}", SOURCE_WORDS, 0)[1].settings
    monkeypatch.setattr(Checkpoint, "load", lambda path: source)
    assert load_source_run(source.settings.replace(init_from="run")) is source
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_source_run(config.replace(init_from="run"))


def test_inherited_words_come_first_and_count_towards_coverage():
    captions = [["dog", "cat", "bird"], ["emu", "emu"]]
    assert Vocabulary.from_captions(captions, 2, inherited_words=["fox", "dog", "cat"]).words == [
        "fox",
        "dog",
        "cat",
        "emu",
    ]
    # A rare word that a new run would learn is added, though the inherited words alone cover 95%.
    assert "emu" in Vocabulary.from_captions(
        [[*map(str, range(40)), "emu"]], None, inherited_words=[*map(str, range(40))]
    )


def test_fine_tuning_learns_new_words_and_check_reports_its_vocabulary(tmp_path, capsys):
    source_directory, caption = run_training(tmp_path / "source"), "a zebrafinch perches on a xylophone"
    source_words = Checkpoint.load(source_directory).vocabulary.words
    data = write_table(tmp_path, {"train": caption, "val": caption, "test": f"{source_words[-1]} quokka"})
    overrides = [*data, f"init_from={source_directory}", "optimizer.lr=0.03", "trainer.max_epochs=30"]
    run = run_training(tmp_path / "run", *overrides, "trainer.check_val_every_n_epoch=30")
    words = Checkpoint.load(run).vocabulary.words
    assert words == [*source_words, "perches", "xylophone", "zebrafinch"]
    assert Captioner.load(run).caption(tmp_path / "train0.png") == caption

    capsys.readouterr()
    main(["check", *TINY, *overrides, "--json"])
    expected = {"words": len(words), "coverage": {"train": 1, "val": 1, "test": 0.5}}
    assert json.loads(capsys.readouterr().out)["vocabulary"] == expected
