"""The seeded augmentation of training images."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from captioner.config.composition import compose
from captioner.config.schema import TrainConfig
from captioner.structures import Regions
from captioner.training.fine_tuning import BackboneFineTuner
from captioner.vision.augmentation import Augmentation, ImageTransform
from captioner.vision.backbones.base import Backbone
from tests.runs import TINY, assert_same_run, load_checkpoint_dict, run_training

AUGMENTATION = Augmentation(seed=0, min_crop_area=0.3, color_jitter=0.1, flip_probability=0.5)


class PixelBackbone(Backbone):
    size, resample = (100, 100), Image.Resampling.BILINEAR

    def load(self, device, dtype):
        pass


def test_a_transform_depends_on_the_seed_the_batch_and_the_image_alone():
    state = torch.get_rng_state()
    expected = AUGMENTATION.sample_transform(3, 5)
    others = [AUGMENTATION.sample_transform(*indices) for indices in ((4, 5), (3, 6), (5, 3))]
    assert len({expected, *others, replace(AUGMENTATION, seed=1).sample_transform(3, 5)}) == 5
    assert AUGMENTATION.sample_transform(3, 5) == expected
    assert expected.apply_to_image(Image.new("RGB", (30, 20))).size == (30, 20)
    assert torch.get_rng_state().equal(state)


def test_the_default_does_not_flip_and_a_released_config_has_no_augmentation():
    config = compose("train", TINY)
    transforms = [Augmentation.from_config(config).sample_transform(0, index) for index in range(100)]
    assert not any(transform.flip for transform in transforms)
    assert all(0.8 <= (x1 - x0) * (y1 - y0) <= 1 for x0, y0, x1, y1 in (transform.crop for transform in transforms))
    released = {key: value for key, value in config.to_dict().items() if key != "augmentation"}
    assert Augmentation.from_config(TrainConfig.from_saved(released)) is None


def test_a_crop_grows_to_contain_the_centre_of_every_box():
    transform = ImageTransform((0.25, 0.25, 0.75, 0.75), 1, 1, flip=False)
    assert transform.include_boxes(torch.tensor([[0, 0.75, 0.25, 1]])).crop == (0.125, 0.25, 0.75, 0.875)


@pytest.mark.parametrize("batch_index", range(8))
def test_boxes_follow_the_pixels(tmp_path, batch_index):
    image = Image.new("RGB", (200, 160))
    image.paste("white", (20, 40, 80, 80))
    image.save(tmp_path / "image.png")
    boxes = torch.tensor([[[0, 0, 1, 1], [0.1, 0.25, 0.4, 0.5], [0, 0, 0, 0]]])
    regions = Regions(torch.zeros(1, 3, 1), boxes, torch.tensor([[True, True, False]]))
    fine_tuner = BackboneFineTuner(PixelBackbone("none"), torch.device("cpu"), AUGMENTATION)
    split = SimpleNamespace(examples=[SimpleNamespace(path=tmp_path / "image.png")])
    pixels, moved = fine_tuner.load_training_pixels(split, [0], regions, batch_index)
    rows, columns = np.nonzero(pixels[0, :, :, 0].numpy() > 128)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert (100 * moved.boxes[0, 1]).tolist() == pytest.approx(expected, abs=1)
    assert moved.boxes[0, ::2].equal(boxes[0, ::2])
    assert not moved.boxes.equal(regions.boxes)


def test_fine_tuning_is_augmented_identically_with_any_worker_count(tmp_path):
    overrides = ["finetune.stages=1", "trainer.max_epochs=1", "data.train=20"]
    augmented = run_training(tmp_path / "augmented", *overrides)
    assert_same_run(run_training(tmp_path / "workers", *overrides, "loader.workers=2"), augmented)
    plain = run_training(tmp_path / "plain", *overrides, "augmentation=null")
    first, second = (load_checkpoint_dict(run / "last.ckpt")["state_dict"] for run in (augmented, plain))
    assert any(not first[name].equal(second[name]) for name in first if name.startswith("backbone."))
