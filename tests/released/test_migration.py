"""Checkpoint format 1 to 2. test_released.py checks that the migrated runs score and resume as they did."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from captioner.checkpoints.checkpoint import Checkpoint
from captioner.checkpoints.migrations import migrate_checkpoint
from captioner.generators.gated import GRUGenerator
from tests.runs import load_checkpoint_dict

RUNS = json.loads(Path(__file__).with_name("expected.json").read_text())


class CustomGRU(GRUGenerator):
    """Inherits renamed layers, and has a layer of its own under a name that built-in generators no longer use."""

    def __init__(self, **options):
        super().__init__(**options)
        self.write = nn.Linear(1, 1, bias=False)


@pytest.mark.parametrize("name", RUNS)
def test_layers_keep_the_order_that_optimizer_state_is_indexed_by(artifacts, name):
    path = artifacts / "unfinished" / RUNS[name]["directory"] / "last.ckpt"
    actual, expected = (
        Checkpoint.load(path).build_trainable_model().state_dict(),
        load_checkpoint_dict(path)["state_dict"],
    )
    torch.testing.assert_close(list(actual.values()), list(expected.values()), rtol=0, atol=0)


def test_layers_of_custom_classes_and_pretrained_networks_keep_their_names():
    names = ["generator.read.weight", "generator.look.weight", "generator.write.1.bias", "backbone.stage/read/weight"]
    config = {"generator": {"kind": "package.Bigram"}, "describer": {"kind": "pretrained_lm"}}
    state_dict = dict.fromkeys([*names, "describer.pretrained.memory.place.weight"])
    migrated = migrate_checkpoint({"config": config, "state_dict": state_dict}, 1)
    assert list(migrated["state_dict"]) == [*names, "describer.language_model.memory.place.weight"]


def test_a_custom_subclass_loads_its_inherited_layers_and_snapshots(artifacts):
    content = load_checkpoint_dict(artifacts / "finished/sghmc/best.ckpt")
    content["config"]["generator"]["kind"] = f"{__name__}.CustomGRU"
    content["state_dict"]["generator.write.weight"] = torch.ones(1, 1)
    content["snapshots"]["weights"]["write.weight"] = torch.ones(len(content["snapshots"]["steps"]), 1, 1)
    torch.save(content, artifacts / "custom.ckpt")
    actual = Checkpoint.load(artifacts / "custom.ckpt").build_inference_model(trust_code=True).state_dict()
    expected = Checkpoint.load(artifacts / "finished/sghmc").build_inference_model().state_dict()
    torch.testing.assert_close({name: value for name, value in actual.items() if ".write." not in name}, expected)


def test_a_custom_subclass_loads_its_weight_average(artifacts):
    content = load_checkpoint_dict(artifacts / "unfinished" / RUNS["lstm"]["directory"] / "last.ckpt")
    content["config"]["generator"]["kind"] = "captioner.generators.gated.LSTMGenerator"  # resolved as a custom class
    torch.save(content, artifacts / "custom.ckpt")
    checkpoint = Checkpoint.load(artifacts / "custom.ckpt")
    average = copy.deepcopy(checkpoint.build_trainable_model(trust_code=True))
    average.load_state_dict(checkpoint.training["average"])
    torch.testing.assert_close(list(average.state_dict().values()), list(content["training"]["average"].values()))


def test_a_migrated_checkpoint_is_not_migrated_again(artifacts):
    expected = Checkpoint.load(artifacts / "unfinished/sgfs/last.ckpt")
    expected.save(artifacts / "saved.ckpt")
    assert load_checkpoint_dict(artifacts / "saved.ckpt")["format_version"] == 2
    actual = Checkpoint.load(artifacts / "saved.ckpt")
    torch.testing.assert_close(actual.state_dict, expected.state_dict)
    assert actual.training["optimizers"][0]["state"][0].keys() == {"running_mean", "update_count", "previous_gradient"}
