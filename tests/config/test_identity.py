"""Which saved run a command resumes, before and after the built-in configs change."""

import shutil
from pathlib import Path

import pytest
import yaml

from captioner.cli import main
from captioner.config.composition import compose_command
from captioner.training.run.data import load_run_data
from captioner.training.run.progress import Progress
from tests.config.defaults import change_defaults
from tests.runs import TINY, assert_same_run, load_checkpoint_dict, run_failing_command

BASE = [*TINY, "data.train=20", "data.val=2", "optimizer.lr=0.01", "generator.image_every_step=false"]


@pytest.fixture(scope="module")
def finished_runs(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        main(["train", *BASE])
    return working_directory / "runs"


@pytest.fixture
def run_directory(finished_runs, tmp_path, monkeypatch):
    """A copy of the run of `BASE`, in its default directory under the working directory."""
    monkeypatch.chdir(tmp_path)
    return next(shutil.copytree(finished_runs, tmp_path / "runs").iterdir())


def locate_run(*overrides, config_dir=None):
    return load_run_data(*compose_command("train", overrides, config_dir=config_dir)).run_directory


def test_interrupted_run_ends_as_if_defaults_had_not_changed(finished_runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "record_validation", lambda *arguments, **options: pytest.fail("interrupted"))
        with pytest.raises(pytest.fail.Exception):
            main(["train", *BASE, "checkpoint.every_n_steps=1"])
    change_defaults(tmp_path / "configs", monkeypatch)
    main(["train", *BASE])
    messages = capsys.readouterr().err
    assert "Resuming from step" in messages
    assert "keeps the settings that it began with" in messages
    (run_directory,) = Path("runs").iterdir()
    assert_same_run(run_directory, finished_runs / run_directory.name)


@pytest.mark.parametrize("defaults_change", [False, True])
def test_other_spellings_are_the_same_run_and_other_values_are_not(run_directory, monkeypatch, defaults_change):
    if defaults_change:
        change_defaults(Path("configs").absolute(), monkeypatch)
    limit = load_checkpoint_dict(run_directory / "last.ckpt")["config"]["decode"]["max_length"]
    same = ["seed=0", "optimizer={lr:1e-2}", "encoder=brnn", "schedule.final=0", "loader.workers=2", "trainer=ddp"]
    for override in [*same, f"objectives.self_critical.max_length={limit}", "data.test=3", "name=tiny"]:
        assert locate_run(override, *reversed(BASE)).path == run_directory, override
    different = ["seed=1", "schedule.final=0.5", "encoder=gru", "alignment=max", "data.seed=7", "name=other"]
    for override in [*different, "objectives.self_critical.max_length=5", "trainer.limit_val_batches=1"]:
        assert locate_run(*BASE, "generator=multimodal_rnn", override).path != run_directory, override
    for dropped in ("optimizer.lr=0.01", "data.train=20"):
        overrides = [override for override in BASE if override != dropped]
        assert locate_run(*overrides, "generator=multimodal_rnn").path != run_directory, dropped


def test_explicit_directory_rejects_a_value_that_has_become_the_default(run_directory, monkeypatch):
    change_defaults(Path("configs").absolute(), monkeypatch)
    overrides = [*BASE, f"run_dir={run_directory}", "generator=multimodal_rnn"]
    assert "schedule.final: was 0.0, is now 0.5" in run_failing_command("train", *overrides, "schedule.final=0.5")
    assert "no setting 'generator.image_every_step'" in run_failing_command("train", *BASE, "seed=1")


def test_length_is_kept_until_a_command_changes_it(run_directory, monkeypatch):
    change_defaults(Path("configs").absolute(), monkeypatch)
    main(["train", *BASE])
    assert load_checkpoint_dict(run_directory / "last.ckpt")["global_step"] == 4
    main(["train", *BASE, "trainer.max_epochs=4"])
    assert load_checkpoint_dict(run_directory / "last.ckpt")["global_step"] == 8
    assert locate_run(*BASE).path == run_directory


def test_count_and_fraction_are_different_values(tmp_path):
    overrides = [*BASE, f"run_dir={tmp_path}", "trainer.max_steps=1"]
    main(["train", *overrides, "trainer.limit_train_batches=1"])
    assert "was 1, is now 1.0" in run_failing_command("train", *overrides, "trainer.limit_train_batches=1.0")


def test_editing_a_custom_experiment_selects_another_run(tmp_path, monkeypatch):
    def write_experiment(content):
        Path("custom/experiment/custom.yaml").write_text(f"# @package _global_\n{content}")

    monkeypatch.chdir(tmp_path)
    Path("custom/experiment").mkdir(parents=True)
    overrides = ["experiment=custom", "trainer.max_steps=1", "trainer.accelerator=cpu", "data.val=2"]
    write_experiment("defaults: [tiny]\nseed: 3")
    main(["train", *overrides, "--config-dir", "custom"])
    (run_directory,) = (tmp_path / "runs").iterdir()
    for content in ("[tiny]\nseed: 4", "[tiny]", "[tiny, {override /encoder: gru}]\nseed: 3", "[kmeans]\nseed: 3"):
        write_experiment(f"defaults: {content}")
        assert locate_run(*overrides, "data.train=40", config_dir="custom").path != run_directory, content
    write_experiment("defaults: [tiny]\nseed: 3  # a comment")
    change_defaults(tmp_path / "configs", monkeypatch)
    assert locate_run(*overrides, config_dir="custom").path == run_directory


def test_run_directory_cannot_choose_the_code_that_is_imported(run_directory):
    record = yaml.safe_load((run_directory / "commands.yaml").read_text())
    record["config"]["optimizer"]["kind"] = "custom_package.Optimizer"
    (run_directory / "commands.yaml").write_text(yaml.safe_dump(record))
    assert locate_run(*BASE, f"run_dir={run_directory}").config.optimizer.kind == "adamw"


def test_checkpoint_without_its_record_is_resumed_and_a_damaged_record_is_reported(run_directory):
    (run_directory / "commands.yaml").write_text("{")
    assert "commands.yaml is damaged" in run_failing_command("train", *BASE, f"run_dir={run_directory}")
    (run_directory / "commands.yaml").unlink()
    assert locate_run(*BASE).load_last_checkpoint().global_step == 4
