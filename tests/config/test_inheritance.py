"""The options that `init_from` takes from its source run."""

import shutil
from dataclasses import replace

import pytest

from captioner import UserError
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.config.composition import compose
from tests.runs import load_checkpoint_dict, run_training

DATA = ["data.train=10", "data.val=2", "trainer.max_steps=1", "trainer.accelerator=cpu"]
MODEL_SECTIONS = ("model", "regions", "backbone", "projection", "encoder", "alignment", "generator", "vocabulary")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    options = ["generator=transformer", "generator.heads=2", "generator.layers=1", "encoder=gru", "alignment=max"]
    return run_training(tmp_path_factory.mktemp("source"), *DATA, *options, "alignment.scale=3", "optimizer.lr=0.05")


def save_variant(source, path, **sections):
    checkpoint = Checkpoint.load(source)
    replace(checkpoint, config=checkpoint.config | sections).save(path)
    return f"init_from={path}"


def test_second_stage_needs_no_model_options_and_resumes_without_its_source(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source, "first")
    command = ["train", "stage=self_critical", "init_from=first", *DATA, "generator.layers=1"]
    main(command)
    (checkpoint_path,) = tmp_path.glob("runs/*/last.ckpt")
    actual, expected = (
        load_checkpoint_dict(checkpoint_path)["config"],
        load_checkpoint_dict(source / "best.ckpt")["config"],
    )
    assert [actual[name] for name in MODEL_SECTIONS] == [expected[name] for name in MODEL_SECTIONS]
    assert actual["optimizer"]["lr"] == compose(
        "train", ["stage=self_critical", "init_from=none"]
    ).optimizer.get_option("lr")
    shutil.rmtree("first")
    main([*command, "trainer.max_steps=2"])
    assert load_checkpoint_dict(checkpoint_path)["global_step"] == 2


def test_overrides_and_recipes_take_precedence(source):
    def compose_from_source(*overrides):
        return compose("train", [f"init_from={source}", *overrides]).to_dict()

    generator = compose_from_source("generator.expansion=3", "generator.dropout=0")["generator"]
    assert [generator[key] for key in ("kind", "heads", "expansion", "dropout")] == ["transformer", 2, 3, 0]
    assert compose_from_source("generator=transformer")["generator"]["heads"] == 2
    assert (
        compose_from_source("generator=lstm")["generator"] == compose("train", ["generator=lstm"]).generator.to_dict()
    )
    assert compose_from_source("generator=mlbl_b")["generator"]["hidden"] == 32  # interpolates the source's word_width
    alignment = compose_from_source("alignment=mrf")["alignment"]
    assert (alignment["beta"], alignment["scale"]) == (0.12, 3)
    assert (
        compose_from_source("backbone=resnet18")["backbone"]
        == compose("train", ["backbone=resnet18"]).backbone.to_dict()
    )
    config = compose_from_source("experiment=mlbl_f", "model.word_width=16")
    assert (config["model"]["width"], config["model"]["word_width"]) == (256, 16)
    assert (config["regions"]["kind"], config["encoder"]["kind"]) == ("whole", "gru")
    with pytest.raises(UserError, match=r"Did you mean generator\.heads\?"):
        compose_from_source("generator.head=2")


def test_configuring_a_component_that_the_source_lacks_adds_it(source, tmp_path):
    override = save_variant(source, tmp_path / "best.ckpt", alignment={"kind": "none"})
    assert compose("train", [override]).alignment.kind == "none"
    assert compose("train", [override, "encoder=lstm"]).alignment.kind == "mrf"
    override = save_variant(source, tmp_path / "best.ckpt", generator={"kind": "none"})
    assert compose("train", [override]).generator.kind == "none"
    assert compose("train", [override, "generator.hidden=8"]).generator.kind == "multimodal_rnn"


def test_boltzmann_machine_is_inherited_with_its_objective(source, tmp_path):
    expected = compose("train", ["boltzmann=dbn", "boltzmann.hidden=8", "objectives.boltzmann.cd_steps=2"]).to_dict()
    sections = {name: expected[name] for name in ("boltzmann", "objectives")}
    actual = compose(
        "train", [save_variant(source, tmp_path / "best.ckpt", **sections), "objectives.boltzmann.weight=0"]
    ).to_dict()
    assert actual["boltzmann"] == expected["boltzmann"]
    assert actual["objectives"]["boltzmann"] == expected["objectives"]["boltzmann"] | {"weight": 0}


def test_source_cannot_import_code_or_read_the_environment(source, tmp_path):
    generator = {"kind": "custom_package.Generator", "title": "${oc.env:HOME}"}
    override = save_variant(source, tmp_path / "best.ckpt", generator=generator)
    with pytest.raises(UserError, match=r"\+\+generator\.kind=custom_package\.Generator"):
        compose("train", [override])
    assert compose("train", [override, "++generator.kind=custom_package.Generator"]).generator.to_dict() == generator
