"""Simulates a later release, whose built-in configs differ."""

import shutil

from omegaconf import OmegaConf

from captioner.config import option_files
from captioner.config.option_files import CONFIGS

CHANGES = {
    "train": {"schedule.final": 0.5, "vocabulary.auto_min_count": 2, "model.feature_dropout": 0.4},
    "optimizer/adamw": {"weight_decay": 0.3, "eps": 0.01},  # eps is a new key
    "trainer/default": {"gradient_clip_val": 0.01},
    "experiment/tiny": {"regions.size": 3, "data.seed": 7, "trainer.max_epochs": 3, "decode.beam_size": 2},
}


def change_defaults(directory, monkeypatch):
    """Use a copy of the built-in configs with a new key, changed defaults and recipe, and another default generator."""
    shutil.copytree(CONFIGS, directory)
    for name, values in CHANGES.items():
        path = directory / f"{name}.yaml"
        content, header = OmegaConf.load(path), "# @package _global_\n" * ("_global_" in path.read_text())
        for key, value in values.items():
            OmegaConf.update(content, key, value)
        path.write_text(header + OmegaConf.to_yaml(content).replace("generator: multimodal_rnn", "generator: gru"))
    monkeypatch.setattr(option_files, "CONFIGS", directory)
