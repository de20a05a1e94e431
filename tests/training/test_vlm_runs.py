"""`experiment=vlm` from the command line to an export, on tiny random models."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from captioner import Captioner, UserError
from captioner.cli import main
from captioner.config.composition import compose
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.tower import VisionTower
from tests.runs import assert_same_run, create_vlm, load_checkpoint_dict, run_evaluation, run_failing_command
from tests.training.interruption import TRAINING_STEP, train_with_interruptions

SPLIT_SIZES = {"train": 8, "val": 3, "test": 3}
MAX_LENGTH = 6
ONE_SGD_STEP = ["trainer.max_steps=1", "optimizer=sgd", "optimizer.lr=1.0", "trainer.gradient_clip_val=0.01"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A table of noise images of several shapes, with two captions and a title each."""
    directory, generator = tmp_path_factory.mktemp("photos"), torch.Generator().manual_seed(0)
    rows = [("image", "caption", "title", "split")]
    for split, count in SPLIT_SIZES.items():
        for index in range(count):
            pixels = torch.randint(256, (40, 24 + 24 * (index % 3), 3), dtype=torch.uint8, generator=generator)
            Image.fromarray(pixels.numpy()).save(directory / (name := f"{split}{index}.png"))
            rows += [(name, text, "mug " * index, split) for text in ("A red dog runs.", f"A cat, {'sat ' * index}!")]
    with (directory / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "captions.csv"


def list_overrides(table, *overrides):
    return [
        *("experiment=vlm", f"vlm.name={create_vlm()}", "vlm.resolution=null", "data=table", f"data.file={table}"),
        *("trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.max_steps=4", "trainer.min_steps=null"),
        *("loader.batch_size=4", "optimizer.lr=0.02", f"decode.max_length={MAX_LENGTH}", "trainer.log_every_n_steps=1"),
        *overrides,
    ]


def train_vlm(run_directory, table, *overrides):
    main(["train", *list_overrides(table, *overrides), f"run_dir={run_directory}"])
    return run_directory


def list_test_images(table):
    return sorted(table.parent.glob("test*.png"))


def score_images(run, table, **options):
    """Return the best caption and its log-probability for each test image."""
    n_best = Captioner.load(run, "cpu").n_best(list_test_images(table), 1, **options)
    return [(best.caption, pytest.approx(best.log_probability, abs=2e-3)) for (best,) in n_best]


def assert_same_scores(actual, expected):
    assert [(caption, score.expected) for caption, score in actual] == expected


def generate_with_transformers(directory, image_path, prompt):
    processor, model = (loader.from_pretrained(directory) for loader in (AutoProcessor, AutoModelForImageTextToText))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(image_path)], return_tensors="pt")
    token_ids = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_LENGTH)[0, inputs["input_ids"].shape[1] :]
    return " ".join(processor.decode(token_ids, skip_special_tokens=True).replace("\ufffd", "").split())


@pytest.fixture(scope="module")
def vlm_run(tmp_path_factory, table):
    return train_vlm(tmp_path_factory.mktemp("vlm_run"), table, "trainer.max_steps=30", "vlm.prompt=Say, what is it?")


def test_checkpoints_hold_only_adapters_and_the_base_revision(vlm_run):
    for name in ("best.ckpt", "last.ckpt"):
        content = load_checkpoint_dict(vlm_run / name)
        assert {key for key in content["state_dict"] if "lora_" not in key} == {"mean_features"}
        assert content["config"]["vlm"]["revision"] == content["extractor"]["backbone"]["revision"] != "auto"


def test_training_lowers_the_perplexity_and_validation_equals_evaluation(vlm_run, table, tmp_path):
    trained, predictions = run_evaluation(vlm_run, tmp_path / "trained", "split=val")
    untrained, _ = run_evaluation(
        create_vlm(),
        tmp_path / "base",
        "split=val",
        "data=table",
        f"data.file={table}",
        f"decode.max_length={MAX_LENGTH}",
    )
    assert trained["perplexity"] < 0.9 * untrained["perplexity"]
    progress = load_checkpoint_dict(vlm_run / "last.ckpt")["training"]["progress"]
    assert trained["perplexity"] == pytest.approx(progress["best_perplexity"], rel=1e-3)
    images = [Image.open(table.parent / prediction["image_id"]) for prediction in predictions]  # not from the store
    assert Captioner.load(vlm_run, "cpu").caption(images) == [prediction["caption"] for prediction in predictions]


@pytest.mark.parametrize(
    "overrides",
    [
        ["vlm.lora_dropout=0.1", "averaging.decay=0.9", "vlm.tiles=2"],
        ["vlm.train_vision=true", "vlm.activation_checkpointing=true", "loader.workers=2"],
        ["vlm=full", "vlm.fast_path=false"],
    ],
    ids=" ".join,
)
def test_an_interrupted_run_resumes_exactly(tmp_path, table, overrides):
    expected = train_vlm(tmp_path / "expected", table, *overrides)
    assert train_with_interruptions(tmp_path / "actual", list_overrides(table, *overrides), TRAINING_STEP, every=3)
    assert_same_run(tmp_path / "actual", expected)


def test_pixels_are_augmented_and_a_tuned_tower_is_stored(tmp_path, table):
    augmented, plain = (
        load_checkpoint_dict(train_vlm(tmp_path / str(index), table, "vlm.train_vision=true", *overrides) / "best.ckpt")
        for index, overrides in enumerate([[], ["augmentation=null"]])
    )
    name = next(name for name in plain["state_dict"] if "vision_model" in name and "lora_B" in name)
    assert plain["state_dict"][name].any()
    assert not torch.equal(augmented["state_dict"][name], plain["state_dict"][name])


def test_a_frozen_tower_encodes_each_image_once(vlm_run, tmp_path, table, monkeypatch):
    monkeypatch.delattr(VisionTower, "encode_images")
    assert (train_vlm(tmp_path, table, "vlm=full", "trainer.max_steps=1") / "best.ckpt").exists()


def test_full_fine_tuning_has_a_lower_learning_rate(tmp_path, table):
    run = train_vlm(tmp_path, table, "vlm=full", "trainer.max_steps=1")
    (optimizer,) = load_checkpoint_dict(run / "last.ckpt")["training"]["optimizers"]
    assert [group["initial_lr"] for group in optimizer["param_groups"] if group["params"]] == [0.02 * 0.05]


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "paligemma", "blip", "florence2"])
def test_other_families_train_and_caption(tmp_path, table, family):
    run = train_vlm(tmp_path, table, f"vlm.name={create_vlm(family)}", "averaging.decay=0.9")
    assert score_images(run, table) != score_images(create_vlm(family), table, beam_size=3, max_length=MAX_LENGTH)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_train_and_resume_as_one_does(tmp_path, table, strategy):
    overrides = [*ONE_SGD_STEP, "averaging.decay=0.9", "vlm.train_vision=true", "schedule.final=1.0"]
    parallel = ["trainer.devices=2", f"trainer.strategy={strategy}"]
    for steps in (1, 3):
        train_vlm(tmp_path / "expected", table, *overrides, f"trainer.max_steps={steps}")
        train_vlm(tmp_path / "actual", table, *overrides, *parallel, f"trainer.max_steps={steps}")
    actual, expected = (load_checkpoint_dict(tmp_path / name / "last.ckpt") for name in ("actual", "expected"))
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(actual["training"]["average"], expected["training"]["average"], rtol=1e-3, atol=1e-7)
    assert (tmp_path / "actual/samples.csv").read_text() == (tmp_path / "expected/samples.csv").read_text()


def test_a_sharded_run_resumes_exactly_with_adamw(tmp_path, table):
    overrides = ["vlm=full", "vlm.activation_checkpointing=true", "trainer.devices=2", "trainer.strategy=fsdp"]
    overrides += ["schedule.final=1.0", "trainer.val_check_interval=2"]
    train_vlm(tmp_path / "expected", table, *overrides)
    for steps in (2, 4):
        train_vlm(tmp_path / "actual", table, *overrides, f"trainer.max_steps={steps}")
    assert_same_run(tmp_path / "actual", tmp_path / "expected")


def test_frozen_weights_are_in_bf16_on_hardware_that_has_it(tmp_path, table, monkeypatch):
    monkeypatch.setattr("captioner.model.vlm_assembly.get_fast_dtype", lambda device: torch.bfloat16)
    run = train_vlm(tmp_path, table, "trainer.precision=bf16-mixed", "averaging.decay=0.9")
    captioner = Captioner.load(run, "cpu")
    dtypes = {("lora_" in name, weight.dtype) for name, weight in captioner.model.named_parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    with (run / "samples.csv").open() as file:
        assert captioner.caption(table.parent / "val0.png") == next(csv.DictReader(file))["caption"]


def test_self_critical_training_continues_a_run(vlm_run, table, tmp_path):
    overrides = [f"init_from={vlm_run}", "data=table", f"data.file={table}", "trainer.max_steps=2"]
    main(["train", "stage=self_critical", *overrides, "trainer.accelerator=cpu", f"run_dir={tmp_path}"])
    before, after = (load_checkpoint_dict(run / "best.ckpt") for run in (vlm_run, tmp_path))
    assert after["config"]["vlm"] == before["config"]["vlm"]
    change = max(
        (after["state_dict"][name] - weight).abs().sum() / weight.numel()
        for name, weight in before["state_dict"].items()
        if weight.numel()
    )
    assert 0 < change < 1e-3


def test_init_from_rejects_other_adapters(vlm_run, table, tmp_path):
    overrides = list_overrides(table, f"init_from={vlm_run}", "vlm.lora_alpha=8", f"run_dir={tmp_path}")
    assert "vlm.lora_alpha: 32.0 there, 8 here" in run_failing_command("train", *overrides)


def test_n_best_lists_consensus_and_ensembles(vlm_run, table):
    images = list_test_images(table)
    for run in (vlm_run, create_vlm()):
        captioner, options = Captioner.load(run, "cpu"), {"beam_size": 4, "max_length": MAX_LENGTH}
        searched, reranked = (captioner.n_best(images, 4, rerank, **options) for rerank in ("none", "consensus"))
        for candidates, reranked_candidates in zip(searched, reranked, strict=True):
            assert {item.caption for item in candidates} == {item.caption for item in reranked_candidates}
            assert [item.score for item in reranked_candidates] == sorted(
                (item.score for item in reranked_candidates), reverse=True
            )
    assert_same_scores(score_images([vlm_run, vlm_run], table), score_images(vlm_run, table))


def test_training_images_are_left_out_of_an_evaluation(vlm_run, table, tmp_path):
    leaky = shutil.copytree(table.parent, tmp_path / "photos")
    shutil.copy(leaky / "train0.png", leaky / "test0.png")
    metrics, _ = run_evaluation(vlm_run, tmp_path / "out", f"data.file={leaky / table.name}")
    assert (metrics["images"], metrics["left_out_as_trained_on"]) == (2, 1)


def test_a_prompt_comes_from_the_run_the_data_or_the_call(tmp_path, table, monkeypatch, capsys):
    prompts, encode_prompt = [], VlmProcessor.encode_prompt
    monkeypatch.setattr(
        VlmProcessor, "encode_prompt", lambda self, text: prompts.append(text) or encode_prompt(self, text)
    )
    run = train_vlm(tmp_path / "run", table, "data.prompt_column=title", "vlm.prompt=Title: {prompt}.")
    assert prompts[:3] == ["Title: .", "Title: mug.", "Title: mug mug."]

    _, predictions = run_evaluation(run, tmp_path / "out")
    by_title = score_images(run, table, prompt=[None, "mug", "mug mug"])
    assert [caption for caption, _ in by_title] == [prediction["caption"] for prediction in predictions]
    assert_same_scores(by_title[1:2], score_images(run, table, prompt="mug")[1:2])
    assert by_title[2][1].expected != score_images(run, table)[2][1].expected

    text = "it's ${oc.env:HOME}, 'a' \\ b"
    main(["caption", str(run), str(list_test_images(table)[0]), "--prompt", text, "decode=greedy"])
    assert prompts[-1] == f"Title: {text}."
    assert run_evaluation(run, tmp_path / "out", "--prompt", text)[0]["prompt"] == text
    assert prompts[-1] == f"Title: {text}."
    with pytest.raises(UserError, match="one for each of the 3 images"):
        score_images(run, table, prompt=["mug"])


def test_a_pretrained_model_captions_as_transformers_does(table, capsys):
    image = list_test_images(table)[0]
    captioner = Captioner.load(create_vlm(), "cpu")
    assert not list(filter(lambda name: "generator" in name, captioner.checkpoint.state_dict))
    main(["caption", str(create_vlm()), str(image), "--json", "--prompt=What?", f"decode.max_length={MAX_LENGTH}"])
    (record,) = json.loads(capsys.readouterr().out)
    assert record["caption"] == captioner.caption(image, prompt="What?", max_length=MAX_LENGTH)
    assert "has no data of its own" in run_failing_command("evaluate", create_vlm())


def test_check_extract_and_report(vlm_run, table, tmp_path, capsys):
    main(["check", *list_overrides(table), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["vocabulary"]["coverage"]["train"] == 1
    main(["extract", *list_overrides(table)])
    main(["report", str(vlm_run), "--out", str(tmp_path / "report.html")])
    assert all(f"val{index}.png" in (tmp_path / "report.html").read_text() for index in range(3))


def test_a_merged_export_loads_in_transformers_and_in_captioner(vlm_run, table, tmp_path):
    main(["export", str(vlm_run), str(tmp_path / "export")])
    export, image = (tmp_path / "export").rename(tmp_path / "moved"), list_test_images(table)[0]
    assert_same_scores(score_images(export, table), score_images(vlm_run, table))
    expected = Captioner.load(vlm_run, "cpu").caption(image, beam_size=1)
    assert generate_with_transformers(export, image, "Say, what is it?") == expected
    for path in export.rglob("*.*"):
        assert str(create_vlm().parent).encode() not in path.read_bytes()

    continued = load_checkpoint_dict(
        train_vlm(tmp_path / "next", table, f"init_from={export}", f"vlm.name={export}") / "best.ckpt"
    )
    assert continued["config"]["vlm"]["prompt"] == "Say, what is it?"


def add_to_hub_cache(directory, repository):
    shutil.copytree(directory, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)


@pytest.fixture
def hub_repository(tmp_path, monkeypatch):
    """The name of the tiny model, in a hub cache of its own that is used offline."""
    repository = tmp_path / "hub" / "models--owner--tiny"
    add_to_hub_cache(create_vlm(), repository)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return "owner/tiny"


def test_a_hub_model_is_evaluated_by_name_and_exported_as_an_adapter(hub_repository, table, tmp_path):
    main(["evaluate", hub_repository, "data=table", f"data.file={table}", f"decode.max_length={MAX_LENGTH}"])
    assert len(list(Path("runs/exports").glob("tiny-*/evaluation/*/metrics.json"))) == 1

    run = train_vlm(tmp_path / "run", table, f"vlm.name={hub_repository}", "trainer.max_steps=30", "vlm.prompt=What?")
    main(["export", str(run), "adapter"])
    adapter_config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (adapter_config["base_model_name_or_path"], adapter_config["revision"]) == (hub_repository, "a" * 40)
    assert_same_scores(score_images("adapter", table), score_images(run, table))
    image = list_test_images(table)[0]
    assert generate_with_transformers("adapter", image, "What?") == Captioner.load(run, "cpu").caption(
        image, beam_size=1
    )


@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_an_uploaded_export_keeps_its_prompt_and_training_images(hub_repository, table, tmp_path, options):
    run = train_vlm(tmp_path / "run", table, f"vlm.name={hub_repository}", "vlm.prompt=/What?")
    main(["export", str(run), "export", *options])
    add_to_hub_cache(tmp_path / "export", tmp_path / "hub" / "models--owner--tuned")
    assert_same_scores(score_images("owner/tuned", table), score_images(run, table))
    assert (
        Captioner.load("owner/tuned", "cpu").checkpoint.trained_on == Captioner.load(run, "cpu").checkpoint.trained_on
    )


def test_long_captions_are_learned_and_decoded_whole(table, tmp_path):
    caption = "A red mug, 12 oz. It has a handle! Is it glazed? Yes: twice."
    rows = "".join(f'{split}{index}.png,"{caption}",{split}\n' for split in ("train", "val") for index in range(3))
    (tmp_path / "long.csv").write_text(f"image,caption,split\n{rows}")
    data = [f"data.file={tmp_path / 'long.csv'}", f"data.root={table.parent}", "decode.max_length=auto"]
    run = train_vlm(tmp_path / "run", table, *data, "vlm=full", "optimizer.lr=0.2", "trainer.max_steps=120")
    assert Captioner.load(run, "cpu").caption(table.parent / "train0.png") == caption


def test_a_changed_base_model_is_rejected_and_a_moved_one_is_found(table, tmp_path):
    base = shutil.copytree(create_vlm(), tmp_path / "base")
    run = train_vlm(tmp_path / "run", table, f"vlm.name={base}", "trainer.max_steps=1")
    (base / "config.json").write_text((base / "config.json").read_text() + "\n")
    with pytest.raises(UserError, match="has changed"):
        Captioner.load(run, "cpu")
    assert Captioner.load(run, "cpu", regions_file=create_vlm()).caption(list_test_images(table)[0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["experiment=vlm", "generator=lstm"], "do not choose: generator"),
        (["experiment=vlm", "finetune.stages=1"], "vlm.train_vision=true"),
        (["experiment=vlm", "vlm.lora_rank=0"], "vlm.lora_rank must be"),
        (["vlm=lora"], "Set experiment=vlm"),
    ],
)
def test_conflicting_settings_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        compose("train", overrides)


def test_unsupported_requests_are_rejected(run, vlm_run, table, tmp_path):
    image = list_test_images(table)[0]
    assert "needs a vision-language model" in run_failing_command("caption", run, image, "--prompt=What?")
    assert "cannot rank" in run_failing_command("evaluate", vlm_run, "rank_by=perplexity", f"out={tmp_path}")
    assert "2 or more processes" in run_failing_command("train", *list_overrides(table, "trainer.strategy=fsdp"))
