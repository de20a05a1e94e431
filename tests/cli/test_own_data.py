"""`check`, and a user's own files, paths and configs from the command line."""

import json

import pytest
import yaml
from PIL import Image

from captioner.cli import main
from captioner.config.composition import compose, run_jobs
from captioner.storage.cache import get_cache_directory
from tests.runs import TINY, run_evaluation, run_failing_command, run_training

UNUSUAL_DIRECTORY_NAME = "my photos, [2024] (été) a=b 'x'"
COLORS = {"红": (200, 0, 0), "绿": (0, 200, 0), "蓝": (0, 0, 200)}


@pytest.fixture
def photos(tmp_path):
    """Twelve plain images with Chinese captions: 6 in train, 3 in val and 3 in test."""
    directory, rows = tmp_path / UNUSUAL_DIRECTORY_NAME, ["image;légende (zh);split"]
    directory.mkdir()
    for index, split in enumerate(["train"] * 6 + ["val"] * 3 + ["test"] * 3):
        name, color = list(COLORS.items())[index % 3]
        Image.new("RGB", (20 + index, 20), color).save(directory / f"{index}.png")
        rows += [f"{index}.png;一张{name}色的图;{split}", f"{index}.png;{name}色;{split}"]
    (directory / "a,b.csv").write_text("\n".join(rows), encoding="utf-8")
    return directory


def get_data_overrides(directory):
    return [
        "data=table",
        f"data.file={directory}/a,b.csv",
        f"data.root={directory}",
        "data.caption_column=légende (zh)",
    ]


def test_check_summarizes_a_valid_data_set(photos, capsys):
    (photos / "9.png").write_bytes((photos / "0.png").read_bytes())
    main(["check", *TINY, "--json", *get_data_overrides(photos), "decode.max_length=4"])
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["captions"], report["distinct_images"]) == (12, 24, 11)
    assert report["splits"]["val"] == {"images": 3, "captions": 6}
    assert (report["lengths"]["min"], report["lengths"]["max"]) == (2, 6)
    assert report["vocabulary"] == {"words": 8, "coverage": {"train": 1, "val": 1, "test": 1}}
    assert [[copy["split"] for copy in group] for group in report["identical_across_splits"]] == [["train", "test"]]
    assert "decode.max_length=6" in report["notes"][0]


def test_check_lists_every_bad_file_and_fails(photos, capsys):
    (photos / "1.png").unlink()
    (photos / "11.png").write_bytes((photos / "11.png").read_bytes()[:60])
    assert "2 of the 12" in run_failing_command("check", *TINY, *get_data_overrides(photos))
    output = capsys.readouterr().out
    assert "/1.png: the file is missing" in output
    assert "/11.png: image file is truncated" in output


def test_estimated_store_size_equals_the_actual_size(photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    main(["check", *TINY, *get_data_overrides(photos), "--json"])
    expected = json.loads(capsys.readouterr().out)["store_bytes"]
    main(["extract", *TINY, *get_data_overrides(photos)])
    (shard,) = get_cache_directory().glob("features/*/*.safetensors")
    header_size = 8 + int.from_bytes(shard.read_bytes()[:8], "little")
    assert shard.stat().st_size - header_size == expected


def test_chinese_captions_go_through_training_output_and_scoring(photos, tmp_path):
    (photos / "11.png").write_text("<html>")
    assert "data.skip_bad=true" in run_failing_command(
        "train", *TINY, *get_data_overrides(photos), f"run_dir={tmp_path / 'run'}"
    )
    overrides = [
        "data.skip_bad=true",
        "trainer.max_epochs=30",
        "trainer.check_val_every_n_epoch=30",
        "optimizer.lr=0.02",
    ]
    run = run_training(photos / "run, 1", *get_data_overrides(photos), *overrides, "alignment=none")
    metrics, predictions = run_evaluation(run, tmp_path / "out")
    assert len(predictions) == 2
    assert all(set(row["caption"]) <= set("一张红绿蓝色的图") and "色" in row["caption"] for row in predictions)
    assert metrics["Bleu_1"] > 0.3


def collect_job_configs(*argv):
    configs = []
    run_jobs("train", lambda config, command: configs.append(config), argv)
    return configs


def test_config_dir_adds_a_users_config_groups(photos, capsys, monkeypatch):
    monkeypatch.chdir(photos.parent)
    (photos / "experiment").mkdir()
    experiment_yaml = "# @package _global_\ndefaults: [tiny]\ndata: {train: 7, size: 32}\ndecode: {beam_size: 9}\n"
    (photos / "experiment/custom.yaml").write_text(experiment_yaml)
    main(["check", "--config-dir", UNUSUAL_DIRECTORY_NAME, "experiment=custom", "--json"])
    assert json.loads(capsys.readouterr().out)["splits"]["train"]["images"] == 7
    swept = collect_job_configs(
        "experiment=custom", "--config-dir", UNUSUAL_DIRECTORY_NAME, "-m", "decode=beam,greedy,sample"
    )
    assert [config.decode.get_option("beam_size") for config in swept] == [9, 1, None]
    assert "There is no directory" in run_failing_command("train", "--config-dir=nowhere")


def test_experiment_options_apply_only_to_their_own_group_choice(capsys):
    sample = compose("train", ["experiment=fast", "decode=sample"]).decode.to_dict()
    assert "beam_size" not in sample
    assert sample["length_penalty"] == 0.5
    main(["train", "--cfg", "experiment=fast", "decode=sample"])
    assert yaml.safe_load(capsys.readouterr().out)["decode"] == sample
    overridden = compose("train", ["experiment=fast", "decode=sample", "decode.beam_size=2"]).decode
    assert overridden.get_option("beam_size") == 2
    assert compose("train", ["experiment=tiny", "generator=lstm"]).generator.hidden == 32
    assert "hidden" not in collect_job_configs("experiment=tiny", "generator=pretrained_lm")[0].generator.to_dict()
