import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import yaml
from PIL import Image

from captioner import Captioner
from captioner.cli import COMMANDS, main
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.training.batch_schedule import BatchSchedule
from tests.runs import (
    TINY,
    list_options,
    load_checkpoint_dict,
    read_metrics_rows,
    run_evaluation,
    run_failing_command,
    run_training,
)

SMALL_RUN_OVERRIDES = [
    "backbone=untrained",
    "regions=whole",
    "trainer.max_epochs=1",
    "vocabulary.min_count=1",
    "model.width=16",
]


def read_examples(run, split):
    return read_corpus(load_checkpoint_dict(run / "best.ckpt")["config"]["data"]).split(split)


def test_run_directory_holds_config_environment_and_logs(run):
    assert yaml.safe_load((run / "config.yaml").read_text())["loader"]["batch_size"] == 30
    (environment,) = json.loads((run / "environment.json").read_text())["environments"]
    assert {"torch", "captioner"} <= environment["packages"].keys()
    assert "git_commit" in environment
    assert len((run / "samples.csv").read_text().splitlines()) == 1 + 3 * 5
    assert all(float(read_metrics_rows(run)[0][f"train/{name}_loss"]) > 0 for name in ("caption", "ranking"))


def test_evaluate_reproduces_the_best_validation_scores(run, tmp_path):
    best = max((row for row in read_metrics_rows(run) if row["val/CIDEr"]), key=lambda row: float(row["val/CIDEr"]))
    metrics, _ = run_evaluation(run, tmp_path, "split=val", "trainer.accelerator=cpu")
    assert metrics["step"] == int(best["step"])
    for name in ("CIDEr", "perplexity", "i2t_R@1"):
        assert metrics[name] == pytest.approx(float(best[f"val/{name}"]))


def test_cached_and_live_captions_agree_and_score_reproduces_the_metrics(run, tmp_path, capsys, monkeypatch):
    metrics, predictions = run_evaluation(run, tmp_path)
    assert metrics["split_source"] in capsys.readouterr().out
    examples = read_examples(run, "test")
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "no features"))
    main(["caption", str(run), "--json", *(str(example.path) for example in examples)])
    live = json.loads(capsys.readouterr().out)
    assert live == [
        {"image": str(example.path), "caption": prediction["caption"]}
        for example, prediction in zip(examples, predictions, strict=True)
    ]
    assert len({entry["caption"] for entry in live}) > 5
    assert Captioner.load(run).caption(Image.open(examples[3].path)) == live[3]["caption"]

    annotations = [{"image_id": example.id, "caption": text} for example in examples for text in example.captions]
    (tmp_path / "references.json").write_text(json.dumps({"annotations": annotations}))
    main(["score", str(tmp_path / "predictions.json"), str(tmp_path / "references.json"), "--json"])
    assert json.loads(capsys.readouterr().out)["CIDEr"] == pytest.approx(metrics["CIDEr"])


@pytest.mark.parametrize(("rerank", "proposal_count"), [("none", 0), ("consensus", 0), ("alignment", 2)])
def test_only_unstored_images_are_extracted_and_boxes_are_proposed_only_if_needed(run, rerank, proposal_count):
    captioner, stored = Captioner.load(run), [example.path for example in read_examples(run, "val")[:4]]
    expected, extractor = captioner.n_best(stored, 1, rerank), captioner.extractor
    mixed = [Image.open(path) if index % 2 else path for index, path in enumerate(stored)]
    with (
        mock.patch.object(extractor.backbone, "prepare", wraps=extractor.backbone.prepare) as backbone_prepare,
        mock.patch.object(extractor.proposer, "prepare", wraps=extractor.proposer.prepare) as proposer_prepare,
    ):
        assert captioner.n_best(mixed, 1, rerank) == expected
    assert (backbone_prepare.call_count, proposer_prepare.call_count) == (2, proposal_count)


def test_evaluations_do_not_overwrite_each_other(run, tmp_path):
    shutil.copy(run / "best.ckpt", tmp_path)
    for overrides in ([], ["split=val"], ["decode.beam_size=1"]):
        main(["evaluate", str(tmp_path), *overrides])
    assert len(list(tmp_path.glob("evaluation/*/metrics.json"))) == 3


def test_training_images_are_excluded_under_any_file_name(run, tmp_path):
    def write_karpathy_data(directory, entries):
        directory.mkdir()
        records = []
        for name, split, source, quality in entries:
            Image.open(source).save(directory / name, quality=quality)
            sentences = [{"raw": f"a {split} photo"}]
            records.append({"filename": name, "split": split, "imgid": len(records), "sentences": sentences})
        dataset = directory.name.split()[0]
        (directory / f"dataset_{dataset}.json").write_text(json.dumps({"dataset": dataset, "images": records}))
        return ["data=karpathy", f"data.root={directory}"]

    a, b, c, d = (example.path for example in read_examples(run, "train")[:4])
    first = [("1000268201_693b08cb0e.jpg", "train", a, 90), ("x.jpg", "train", b, 90), ("v.jpg", "val", c, 90)]
    main(
        [
            "train",
            *SMALL_RUN_OVERRIDES,
            *write_karpathy_data(tmp_path / "flickr8k", first),
            f"run_dir={tmp_path / 'run'}",
        ]
    )
    assert load_checkpoint_dict(tmp_path / "run/best.ckpt")["vocabulary"] == ["a", "photo", "train"]
    second = [("1000268201.jpg", "test", a, 50), ("copy.jpg", "test", b, 90), ("new.jpg", "test", d, 90)]
    metrics, predictions = run_evaluation(
        tmp_path / "run", tmp_path, *write_karpathy_data(tmp_path / "flickr30k (é=1, [2])", second)
    )
    assert (metrics["images"], metrics["left_out_as_trained_on"]) == (1, 2)
    assert [prediction["image_id"] for prediction in predictions] == ["new.jpg"]


def test_coco_trains_and_keeps_its_integer_ids(shared_data_directory, tmp_path):
    main(
        [
            "train",
            *SMALL_RUN_OVERRIDES,
            "data=coco",
            f"data.root={shared_data_directory / 'coco'}",
            f"run_dir={tmp_path}",
        ]
    )
    metrics, predictions = run_evaluation(tmp_path, tmp_path / "out")
    assert metrics["images"] == len(predictions) > 0
    assert all(type(prediction["image_id"]) is int for prediction in predictions)


@pytest.mark.parametrize(
    ("disabled_group", "present_metric", "absent_metric"),
    [("alignment", "CIDEr", "i2t_R@1"), ("generator", "i2t_R@1", "CIDEr")],
)
def test_model_with_a_disabled_component_trains_and_evaluates(tmp_path, disabled_group, present_metric, absent_metric):
    metrics, _ = run_evaluation(run_training(tmp_path, f"{disabled_group}=none"), tmp_path / "out")
    assert present_metric in metrics
    assert absent_metric not in metrics


def test_training_reuses_the_features_of_extract(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    main(["extract", *TINY])
    assert "Extracting" in capsys.readouterr().err
    run_evaluation(run_training(tmp_path / "run"), tmp_path / "out")
    assert "Extracting" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "choice", [f"{group}={name}" for group in ("experiment", "trainer") for name in list_options(group)]
)
def test_every_preset_composes(choice, capsys):
    main(["train", "--cfg", choice, "seed=7"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["seed"], config["trainer"]["num_nodes"]) == (7, 1)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_neither_torch_nor_pydantic(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "captioner", command, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert f"usage: captioner {command}" in result.stdout.replace("train|extract", command)
    assert "torch" not in result.stderr
    assert "pydantic" not in result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data=flickr9k", "Choose from: coco, flickr30k"),
        ("optimizer.rate=1", "no setting 'optimizer.rate'"),
        ("trainer.max_epoch=1", "no setting 'trainer.max_epoch'"),
        ("flickr8k", "KEY=VALUE"),
        ("seed=(", "Cannot read the override"),
        ("seed=1,2", "--multirun"),
        ("seed=-1", "seed must be a whole number"),
        ("loader.batch_size=0", "loader.batch_size must be"),
        ("optimizer.lr=fast", "optimizer.lr must be a number"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("+generator.layers_=2", "unexpected keyword"),
        ("alignment.beta=-1", "0 or more"),
        ("checkpoint.monitor=BLEU", "one of: Bleu_1"),
        ("backbone.name=resnet19", "timm has no model"),
        ("vocabulary.min_count=9999", "Lower vocabulary.min_count"),
        ("trainer.accelerator=gpu trainer.devices=99", "GPUs"),
        ("init_from=nowhere", "There is no run"),
        ("optimizer=sgd optimizer.lr=1e30", "diverged"),
    ],
)
def test_invalid_training_override_gives_a_short_error(tmp_path, overrides, message, capsys):
    error_message = run_failing_command("train", *TINY, f"run_dir={tmp_path}", *overrides.split())
    assert message in error_message
    assert len(error_message.splitlines()) <= 6
    assert "Error executing" not in capsys.readouterr().err


def test_invalid_input_to_other_commands_gives_an_error(run, tmp_path):
    for name in ("one.jpg", "two.jpg"):
        (tmp_path / name).write_text(name)
    assert "data.root has no value" in run_failing_command("train", "data=coco")
    assert "nowhere" in run_failing_command("extract", "data=flickr8k", "data.root=nowhere")
    assert "not a run directory" in run_failing_command("evaluate", tmp_path)
    assert "split must be one of" in run_failing_command("evaluate", run, "split=dev")
    assert "no image or directory" in run_failing_command("caption", run, tmp_path / "missing.jpg")
    error_message = run_failing_command("caption", run, tmp_path)
    assert "one.jpg" in error_message
    assert "two.jpg" in error_message


def test_compare_and_summarize_read_what_evaluate_writes(run, tmp_path, capsys):
    beam, greedy = (run_evaluation(run, tmp_path / name, f"decode={name}")[0] for name in ("beam", "greedy"))
    low, high = beam["intervals"]["CIDEr"]
    assert low < beam["CIDEr"] < high
    capsys.readouterr()
    main(["compare", str(tmp_path / "beam"), str(tmp_path / "greedy"), "--json"])
    compared = json.loads(capsys.readouterr().out)["CIDEr"]
    assert (compared["a"], compared["b"]) == pytest.approx((beam["CIDEr"], greedy["CIDEr"]))
    main(["summarize", str(tmp_path / "beam"), "--json"])
    assert json.loads(capsys.readouterr().out)["CIDEr"]["mean"] == beam["CIDEr"]
    assert "decode settings" in run_failing_command("summarize", tmp_path / "beam", tmp_path / "greedy")


def test_server_split_captions_every_image_including_training_images(run, tmp_path):
    for directory in ("annotations", "test2014"):
        (tmp_path / directory).mkdir()
    images = [{"id": number, "file_name": f"COCO_test2014_{number:012}.jpg"} for number in (7, 9)]
    for image, example in zip(images, read_examples(run, "train"), strict=False):
        shutil.copy(example.path, tmp_path / "test2014" / image["file_name"])
    (tmp_path / "annotations/image_info_test2014.json").write_text(json.dumps({"images": images}))
    data = ["data=coco", f"data.root={tmp_path}", "data.server=test2014"]
    main(["evaluate", str(run), *data, "split=server", f"out={tmp_path / 'out'}"])
    results = json.loads((tmp_path / "out/captions_test2014_captioner_results.json").read_text())
    assert [(result["image_id"], bool(result["caption"])) for result in results] == [(7, True), (9, True)]


def test_a_missing_meteor_is_reported_before_decoding(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Java" in run_failing_command("evaluate", run, "meteor=true", f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_a_small_data_set_is_trained_for_enough_steps():
    small, large = (BatchSchedule(count, compose("train", [])) for count in (40, 6000))
    assert (small.total_steps, small.validation_interval) == (400, 40)
    assert (large.total_steps, large.validation_interval) == (1200, 120)
