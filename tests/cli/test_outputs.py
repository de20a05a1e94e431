"""`--out` replaces only captioner's own files."""

import numpy as np
import pytest
from PIL import Image

from captioner.cli.commands import outputs
from captioner.grounding.picture import draw
from captioner.grounding.region_captions import RegionCaption
from captioner.inference.dreaming import write_animation
from captioner.report.page import render_page
from captioner.storage.json_files import write_json
from tests.runs import run_failing_command

PHOTO = Image.effect_noise((200, 150), 60).convert("RGB")
PHRASES = [RegionCaption("a red ball", (10, 10, 90, 90), 1.0)]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report absent", "page.html"),
        ("align absent photo.png ball", "picture.png"),
        ("align absent photo.png ball", "picture.pdf"),
        ("caption absent photo.png --regions", "picture.jpg"),
        ("ground absent scenes", "scores.json"),
        ("dream absent . ball", "dream.gif"),
        ("embed absent photo.png", "joint.npz"),
    ],
)
def test_user_file_is_rejected_before_the_run_is_loaded(tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("photo.png")
    (tmp_path / name).write_text("user content")
    assert "pass --overwrite" in run_failing_command(*command.split(), "--out", name)
    assert "There is no run" in run_failing_command(*command.split(), "--out", name, "--overwrite")
    assert "not a writable directory" in run_failing_command(*command.split(), "--out", f"photo.png/{name}")
    assert (tmp_path / name).read_text() == "user content"


@pytest.mark.parametrize("suffix", outputs.PICTURE_FORMATS)
def test_picture_is_distinguished_from_photo(tmp_path, suffix):
    outputs.save_picture(draw(PHOTO, PHRASES), tmp_path / f"picture{suffix}")
    PHOTO.resize((600, 400)).save(tmp_path / f"photo{suffix}")
    assert outputs.is_picture(tmp_path / f"picture{suffix}")
    assert not outputs.is_picture(tmp_path / f"photo{suffix}")


def test_unsigned_png_is_recognized(tmp_path):
    draw(PHOTO, PHRASES).save(tmp_path / "picture.png")
    assert outputs.is_picture(tmp_path / "picture.png")


def test_other_outputs_are_distinguished_from_user_files(tmp_path):
    write_animation(tmp_path / "generated.gif", [[PHOTO, PHOTO]] * 3, "ball")
    PHOTO.save(tmp_path / "user.gif", duration=500)
    (tmp_path / "generated.html").write_text(render_page({}))
    (tmp_path / "user.html").write_text("<!doctype html>\n<title>captioner report</title>")
    np.savez(tmp_path / "generated.npz", images=[0], joint=[0])
    np.savez(tmp_path / "user.npz", images=[0], joint=[0], labels=[0])
    write_json(tmp_path / "generated.json", {"images": 2, "phrases": 2, "left_out_as_trained_on": 0, "intervals": {}})
    write_json(tmp_path / "user.json", {"images": [], "phrases": []})
    recognizers = {
        "gif": outputs.is_animation,
        "html": outputs.is_report,
        "npz": outputs.is_embedding_file,
        "json": outputs.is_grounding_file,
    }
    for suffix, is_generated in recognizers.items():
        assert is_generated(tmp_path / f"generated.{suffix}"), suffix
        assert not is_generated(tmp_path / f"user.{suffix}"), suffix
