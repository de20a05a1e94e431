import hashlib
import itertools
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from captioner.data.corpus import SPLITS
from captioner.data.reading import read_corpus
from captioner.data.scenes import VERSION, Scenes, make_scene
from captioner.data.synthetic.drawing import draw_scene
from captioner.data.synthetic.layout import COLORS, SHAPES
from captioner.errors import UserError

SCENES = [make_scene("train", index) for index in range(300)]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))


@pytest.mark.parametrize("size", [32, 75, 128])
def test_boxes_are_tight_and_disjoint(size):
    reader = Scenes(train=40, val=2, test=2, size=size, seed=3)
    for example in reader.read().examples:
        scene = reader.scene(example)
        assert example.captions == tuple(caption.text for caption in scene.captions)
        with Image.open(example.path) as image:
            pixels = np.asarray(image)
        masks = {color: (pixels == rgb).all(-1) for color, rgb in COLORS.items()}
        boxes = {color: Image.fromarray(mask).getbbox() for color, mask in masks.items() if mask.any()}
        assert boxes == {scene_object.color: scene_object.box for scene_object in scene.objects}
        for a, b in itertools.combinations(boxes.values(), 2):
            assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]


def test_shapes_have_their_analytic_area():
    areas = {"circle": np.pi / 4, "square": 1, "triangle": 1 / 2, "diamond": 1 / 2, "cross": 5 / 9}
    for scene in SCENES[:30]:
        pixels = np.asarray(draw_scene(scene.background, scene.objects, 128))
        for scene_object in scene.objects:
            x0, y0, x1, y1 = scene_object.box
            mask = (pixels[y0:y1, x0:x1] == COLORS[scene_object.color]).all(-1)
            assert mask.mean() == pytest.approx(areas[scene_object.shape], abs=0.04)
            assert np.array_equal(mask, mask[::-1]) == (scene_object.shape != "triangle")


def test_captions_are_true():
    relations = {
        "to the left of": lambda a, b: a[2] < b[0],
        "to the right of": lambda a, b: a[0] > b[2],
        "above": lambda a, b: a[3] < b[1],
        "below": lambda a, b: a[1] > b[3],
    }
    positions = {
        r"(on the|top|bottom) left": lambda x, y: x < 1 / 3,
        r"(on the|top|bottom) right": lambda x, y: x > 2 / 3,
        "top": lambda x, y: y < 1 / 3,
        "bottom": lambda x, y: y > 2 / 3,
        "middle": lambda x, y: 1 / 3 < x < 2 / 3 and 1 / 3 < y < 2 / 3,
    }
    seen = set()
    for scene in SCENES:
        for caption in scene.captions:
            words = caption.text.split()
            mentioned = [scene.objects[mention.object] for mention in caption.mentions]
            assert len(mentioned) == sum(word in SHAPES for word in words)
            for mention, scene_object in zip(caption.mentions, mentioned, strict=True):
                phrase = " ".join(words[mention.start : mention.end])
                assert re.fullmatch(f"an? ({scene_object.size} )?{scene_object.color} {scene_object.shape}", phrase)
            assert ("light" if max(scene.background.top) < 128 else "dark") not in words
            x0, y0, x1, y1 = mentioned[0].box
            for text, predicate in relations.items():
                if text in caption.text:
                    seen.add(text)
                    assert predicate(mentioned[0].box, mentioned[1].box)
            for text, predicate in positions.items():
                if re.search(text, caption.text):
                    seen.add(text)
                    assert predicate((x0 + x1) / 256, (y0 + y1) / 256)
    assert seen == {*relations, *positions}


def test_scenes_vary():
    assert {len(scene.objects) for scene in SCENES} == {1, 2, 3}
    assert len({(scene_object.color, scene_object.shape) for scene in SCENES for scene_object in scene.objects}) == 40
    assert {len({caption.text for caption in scene.captions}) for scene in SCENES} == {5}
    assert any(len(caption.mentions) < len(scene.objects) for scene in SCENES for caption in scene.captions)
    assert make_scene("train", 0, seed=1) != SCENES[0]


def test_splits_cannot_share_an_image():
    residues = [{make_scene(split, index).background.top[2] % 3 for index in range(30)} for split in SPLITS]
    assert residues == [{0}, {1}, {2}]


def test_images_change_only_with_the_version():
    pixels = b"".join(draw_scene(scene.background, scene.objects, 128).tobytes() for scene in SCENES[:50])
    assert (VERSION, hashlib.sha256(pixels).hexdigest()[:16]) == (1, "8ace7240d0c8ba9b")


def test_adding_scenes_does_not_rewrite_cached_images():
    examples = Scenes(train=2, val=1, test=1).read().examples
    inodes = [example.path.stat().st_ino for example in examples]
    assert set(examples) < set(Scenes(train=4, val=2, test=2).read().examples)
    assert [example.path.stat().st_ino for example in examples] == inodes


def test_killed_and_concurrent_writers_leave_complete_files(tmp_path):
    def start_writer(count):
        code = f"from captioner.data.scenes import Scenes; Scenes({count}, 0, 0).read()"
        return subprocess.Popen([sys.executable, "-c", code])

    with start_writer(2000) as killed:
        while not any(tmp_path.rglob("*.png")):
            assert killed.poll() is None
            time.sleep(0.002)
        killed.kill()
    directory = next(tmp_path.rglob("*.png")).parent
    (directory / f".train-00000.png.{'0' * 32}.partial").write_bytes(b"half")
    count = len(list(directory.glob("*.png"))) + 100
    assert [process.wait() for process in [start_writer(count), start_writer(count)]] == [0, 0]
    assert not list(directory.glob(".*.partial"))
    for index in range(count):
        scene = make_scene("train", index)
        with Image.open(directory / f"train-{index:05d}.png") as image:
            assert image.tobytes() == draw_scene(scene.background, scene.objects, 128).tobytes()


@pytest.mark.parametrize("option", [{"train": -1}, {"size": 8}, {"val": "many"}])
def test_invalid_options_are_reported(option):
    with pytest.raises(UserError, match=f"data.{next(iter(option))}"):
        read_corpus({"kind": "scenes", **option})


def test_an_unwritable_cache_is_reported(tmp_path):
    (tmp_path / "scenes").touch()
    with pytest.raises(UserError, match="CAPTIONER_CACHE"):
        Scenes(1, 0, 0).read()
