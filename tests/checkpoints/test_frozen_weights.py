"""A frozen `pretrained_lm` is named by its checkpoints, and not stored in them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from captioner import Captioner, UserError
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from tests.runs import TINY, create_language_model, list_scene_words, load_checkpoint_dict, run_training

POSITIONS = "generator.language_model.transformer.wpe.weight"


@pytest.fixture
def base_directory(tmp_path):
    return shutil.copytree(create_language_model(list_scene_words()), tmp_path / "base")


@pytest.fixture
def frozen_run(tmp_path, base_directory):
    overrides = ["generator=pretrained_lm", "~generator.hidden", f"generator.name={base_directory}", "alignment=none"]
    main(["train", *TINY, *overrides, "trainer.max_steps=2", "averaging.decay=0.9", f"run_dir={tmp_path / 'run'}"])
    return tmp_path / "run"


def test_files_omit_the_weights_and_loading_restores_them(frozen_run, base_directory):
    last = load_checkpoint_dict(frozen_run / "last.ckpt")
    names = [*load_checkpoint_dict(frozen_run / "best.ckpt")["state_dict"], *last["state_dict"]]
    assert not [name for name in (*names, *last["training"]["average"]) if "language_model" in name]
    expected = load_file(base_directory / "model.safetensors")["transformer.wpe.weight"]
    assert torch.equal(Captioner.load(frozen_run, "cpu").model.state_dict()[POSITIONS], expected)


def test_an_export_holds_a_local_base_model_and_a_run_needs_it_unchanged(frozen_run, base_directory, tmp_path):
    main(["export", str(frozen_run), str(tmp_path / "export")])
    expected = Checkpoint.load(frozen_run).state_dict
    (base_directory / "model.safetensors").unlink()  # `expected` maps the old file
    (base_directory / "model.safetensors").write_bytes(b"other weights")
    torch.testing.assert_close(Checkpoint.load(tmp_path / "export").state_dict, expected, rtol=0, atol=0)
    assert str(tmp_path) not in (tmp_path / "export" / "vocabulary.json").read_text()
    with pytest.raises(UserError, match="is missing or has changed"):
        Checkpoint.load(frozen_run)


def test_weights_that_were_ever_trained_stay_in_later_checkpoints(frozen_run, tmp_path):
    source = frozen_run
    for frozen in (False, True):
        overrides = [f"init_from={source}", f"generator.frozen={frozen}", "~generator.hidden", "trainer.max_steps=2"]
        source = run_training(tmp_path / str(frozen), *overrides)
    tuned, refrozen = (load_checkpoint_dict(tmp_path / name / "best.ckpt")["state_dict"] for name in ("False", "True"))
    assert torch.equal(refrozen[POSITIONS], tuned[POSITIONS])
    assert not torch.equal(tuned[POSITIONS], Checkpoint.load(frozen_run).state_dict[POSITIONS])
