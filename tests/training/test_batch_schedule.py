"""A run's length: every recipe suits a small data set, and an explicit length is obeyed."""

from functools import cache

import pytest
from torch import nn

from captioner.config.composition import compose
from captioner.config.schema import TrainConfig
from captioner.text.vocabulary import Vocabulary
from captioner.training.batch_schedule import BatchSchedule
from captioner.training.snapshot_schedule import SnapshotSchedule
from tests.runs import list_options, read_metrics_rows, run_training

FLICKR8K_IMAGE_COUNT = 6000
# The steps and the validation interval behind the figures in the docs.
FLICKR8K_SCHEDULES = {
    "": (1200, 120),
    "experiment=alignment": (300, 300),
    "experiment=alignment_pretrained": (60, 20),
    "experiment=bayesian": (3600, 3600),
    "experiment=bayesian_baseline": (2000, 400),
    "experiment=bayesian_control": (3600, 3600),
    "experiment=coco": (900, 60),
    "experiment=dbm": (1800, 600),
    "experiment=dbm_captions": (480, 480),
    "experiment=end_to_end": (480, 600),
    "experiment=fast": (2880, 960),
    "experiment=flickr30k": (1440, 120),
    "experiment=karpathy2015": (3600, 1200),
    "experiment=kmeans": (600, 600),
    "experiment=mlbl_b": (600, 600),
    "experiment=mlbl_f": (600, 600),
    "experiment=quickstart": (1440, 240),
    "experiment=scenes_alignment": (2800, 2800),
    "experiment=sprint": (1440, 240),
    "experiment=vlm": (2400, 2400),
    "experiment=fast stage=self_critical": (960, 960),
    "experiment=alignment stage=region_captions": (300, 300),
}


@pytest.fixture(scope="module")
def get_config():
    """Return a function that composes the overrides in a string. A recipe that needs `init_from` gets null."""
    return cache(lambda overrides: compose("train", [*overrides.split(), "data=scenes", "init_from=null"]))


def test_every_recipe_is_listed():
    assert {f"experiment={name}" for name in list_options("experiment")} - FLICKR8K_SCHEDULES.keys() == {
        "experiment=tiny"
    }


@pytest.mark.parametrize("recipe", FLICKR8K_SCHEDULES)
def test_a_recipe_is_lengthened_only_on_a_small_data_set(recipe, get_config):
    config = get_config(recipe)
    schedule, trainer = BatchSchedule(FLICKR8K_IMAGE_COUNT, config), config.trainer
    assert (schedule.total_steps, schedule.validation_interval) == FLICKR8K_SCHEDULES[recipe]
    for image_count in (1, 7, 60, 250):
        schedule = BatchSchedule(image_count, config)
        unlengthened_steps = trainer.auto_epochs * schedule.steps_per_epoch
        assert trainer.min_steps <= schedule.total_steps <= max(2 * trainer.min_steps - 1, unlengthened_steps)
        assert schedule.get_epoch(schedule.total_steps) == trainer.auto_epochs
        validation_count = sum(map(schedule.is_validation_step, range(1, schedule.total_steps + 1)))
        is_lengthened = schedule.passes_per_epoch > 1
        assert (min(5, trainer.auto_epochs) if is_lengthened else 1) <= validation_count <= trainer.auto_epochs
    options = config.vocabulary
    vocabulary = Vocabulary.from_captions([["a", "zebrafinch"]], options.min_count, options.auto_min_count)
    assert vocabulary.words == ["a", "zebrafinch"]


@pytest.mark.parametrize(
    ("overrides", "expected_steps"),
    [
        ("trainer.max_epochs=auto trainer.max_steps=1000", 1000),
        ("trainer.max_steps=7", 7),
        ("experiment=fast trainer.max_steps=1000", 1000),
        ("experiment=tiny trainer.max_steps=1000", 1000),
        ("experiment=fast trainer.max_epochs=12", 120),
        ("experiment=fast trainer.max_epochs=12 trainer.max_steps=1000", 120),
        ("experiment=fast stage=self_critical trainer.max_epochs=1", 10),
        ("experiment=fast trainer.min_steps=null", 120),
    ],
)
def test_an_explicit_length_is_obeyed(overrides, expected_steps, get_config):
    assert BatchSchedule(250, get_config(overrides)).total_steps == expected_steps


def test_limit_train_batches_is_not_compensated(get_config):
    assert (
        BatchSchedule(FLICKR8K_IMAGE_COUNT, get_config("experiment=fast trainer.limit_train_batches=2")).total_steps
        == 24
    )


def test_a_run_of_checkpoint_format_1_keeps_its_schedule(get_config):
    config = get_config("trainer.check_val_every_n_epoch=5")
    saved = config.to_dict()
    del saved["trainer"]["auto_epochs"], saved["trainer"]["min_steps"]
    schedule = BatchSchedule(250, TrainConfig.from_saved(saved))
    assert (schedule.total_steps, schedule.validation_interval, schedule.count_steps(1)) == (400, 200, 5)


def test_a_small_data_set_keeps_as_many_snapshots(get_config):
    config = get_config("experiment=bayesian")
    schedules = [BatchSchedule(image_count, config) for image_count in (40, 250, FLICKR8K_IMAGE_COUNT)]
    assert [len(SnapshotSchedule(schedule, nn.Linear(1, 1), config.snapshots).steps) for schedule in schedules] == [
        13
    ] * 3


def test_an_automatic_run_contains_every_boltzmann_stage(tmp_path):
    overrides = ["boltzmann=dbm", "boltzmann.hidden=8", "boltzmann.joint=8", "generator=none", "alignment=none"]
    overrides += ["objectives.boltzmann.pretraining=[1,1,2]", "data.train=10", "trainer.min_steps=12"]
    rows = read_metrics_rows(run_training(tmp_path, *overrides))
    (column,) = (name for name in rows[0] if name.endswith("boltzmann_stage"))
    assert [float(row[column]) for row in rows if row[column]] == [0] * 2 + [1] * 2 + [2] * 4 + [3] * 4
