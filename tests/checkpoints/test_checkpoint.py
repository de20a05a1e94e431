import os

import pytest
import torch
from PIL import Image

from captioner import Captioner, UserError
from captioner.checkpoints.checkpoint import FORMAT, Checkpoint
from captioner.decoding.beam import BeamSearch
from tests.runs import load_checkpoint_dict, run_evaluation, run_failing_command


class CustomSearch(BeamSearch):
    instance_count = 0

    def __init__(self, **options):
        CustomSearch.instance_count += 1
        super().__init__(**options)


class PickledCall:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_edited_checkpoint(run, tmp_path, change):
    content = load_checkpoint_dict(run / "best.ckpt")
    change(content)
    torch.save(content, tmp_path / "edited.ckpt")
    return tmp_path / "edited.ckpt"


def test_a_checkpoint_is_self_contained_and_pickles_no_class(run, tmp_path, monkeypatch):
    image = Image.new("RGB", (50, 40), "red")
    expected = Captioner.load(run).caption(image)
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "empty"))
    (tmp_path / "moved.ckpt").write_bytes((run / "best.ckpt").read_bytes())
    assert Captioner.load(tmp_path / "moved.ckpt").caption([image]) == [expected]
    assert b"captioner." not in (run / "last.ckpt").read_bytes()


def test_custom_code_runs_only_when_trusted(run, tmp_path):
    kind = f"{__name__}.CustomSearch"
    path = save_edited_checkpoint(run, tmp_path, lambda content: content["config"]["decode"].update(kind=kind))
    image = Image.new("RGB", (8, 8))
    with pytest.raises(UserError, match="--trust-code"):
        Captioner.load(path).caption(image)
    assert CustomSearch.instance_count == 0
    Captioner.load(path, trust_code=True).caption(image)
    assert CustomSearch.instance_count == 1


@pytest.mark.parametrize("group", ["generator", "encoder", "alignment", "data", "decode"])
def test_no_component_of_a_checkpoint_imports_custom_code(run, tmp_path, group):
    path = save_edited_checkpoint(
        run, tmp_path, lambda content: content["config"][group].update(kind="collections.OrderedDict")
    )
    assert "--trust-code" in run_failing_command("evaluate", path)


def test_settings_are_cached_until_the_config_changes_and_are_not_stored(run):
    checkpoint = Checkpoint.load(run)
    settings = checkpoint.settings
    assert checkpoint.settings is settings
    checkpoint.config["seed"] += 1
    assert checkpoint.settings.seed == settings.seed + 1
    assert checkpoint.to_plain().keys() == load_checkpoint_dict(run / "best.ckpt").keys()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda config: config.pop("model"), "model"),
        (lambda config: config.update(decode=[1]), "decode"),
        (lambda config: config["model"].update(width="wide"), "model.width"),
    ],
)
def test_an_invalid_config_raises_a_user_error_that_names_the_key(run, tmp_path, change, key):
    path = save_edited_checkpoint(run, tmp_path, lambda content: change(content["config"]))
    with pytest.raises(UserError, match=f"config is invalid.*{key}"):
        Captioner.load(path)


def test_a_pickled_call_is_never_executed(run, tmp_path):
    path = save_edited_checkpoint(
        run, tmp_path, lambda content: content.update(extra=PickledCall(tmp_path / "created"))
    )
    with pytest.raises(UserError, match="tensors and plain values"):
        Captioner.load(path, trust_code=True)
    assert not (tmp_path / "created").exists()


def test_a_checkpoints_text_is_not_interpolated(run, tmp_path):
    path = save_edited_checkpoint(
        run, tmp_path, lambda content: content["config"]["data"].update(exclude="/${oc.env:HOME}")
    )
    assert "/${oc.env:HOME}" in run_failing_command("evaluate", path)
    assert run_evaluation(path, tmp_path, "data.exclude=null")[0]["images"] == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(format_version=FORMAT + 1), "Upgrade"),
        (lambda content: content.pop("format_version"), "not a captioner checkpoint"),
        (lambda content: content.pop("vocabulary"), "is incomplete"),
        (lambda content: content["state_dict"].popitem(), "do not fit"),
    ],
)
def test_invalid_content_is_rejected(run, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        Captioner.load(save_edited_checkpoint(run, tmp_path, change))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-20000] + bytes(9) + data[-19991:]],
)
def test_corruption_is_detected(run, tmp_path, damage):
    (tmp_path / "best.ckpt").write_bytes(damage((run / "best.ckpt").read_bytes()))
    with pytest.raises(UserError, match="damaged"):
        Captioner.load(tmp_path)
