"""Training and resuming Boltzmann machines, and the commands that use them."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from captioner import Captioner
from captioner.boltzmann.words import FUNCTION_WORDS
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.data.reading import read_corpus
from captioner.inference.dreaming import find_dream_neighbors
from captioner.text.vocabulary import split_words
from tests.runs import (
    TINY,
    assert_same_run,
    list_options,
    load_checkpoint_dict,
    read_metrics_rows,
    run_evaluation,
    run_failing_command,
    run_training,
)
from tests.training.interruption import TRAINING_STEP, train_with_interruptions

MACHINE_ONLY_OVERRIDES = ["generator=none", "alignment=none"]
# Eight steps: two for each training stage.
ALL_STAGES_OVERRIDES = [
    *("boltzmann.hidden=8", "boltzmann.joint=8", "objectives.boltzmann.pretraining=[0.5,0.5,0.5]"),
    *MACHINE_ONLY_OVERRIDES,
]
WIDE_DBM_OVERRIDES = ["boltzmann=dbm", "boltzmann.hidden=128", "boltzmann.joint=128", "boltzmann.components=24"]
CONVERGING_OVERRIDES = [
    *("data.train=600", "data.val=100", "data.test=60", "loader.batch_size=50", "optimizer.lr=0.02"),
    *("objectives.boltzmann.pretraining=[6,6,6]", "trainer.max_epochs=26", "trainer.check_val_every_n_epoch=9"),
    *("schedule.warmup_steps=0", "trainer.log_every_n_steps=50", "boltzmann.spread=2"),
    *WIDE_DBM_OVERRIDES,
    *MACHINE_ONLY_OVERRIDES,
]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return run_training(tmp_path_factory.mktemp("dbm"), *CONVERGING_OVERRIDES)


def read_examples(run_directory, split):
    return read_corpus(Checkpoint.load(run_directory).settings.data).split(split)


def load_weights(path):
    return load_checkpoint_dict(path)["state_dict"]


def list_content_words(example):
    return [word for caption in example.captions for word in split_words(caption) if word not in FUNCTION_WORDS]


@pytest.mark.parametrize("kind", list_options("boltzmann"))
def test_run_interrupted_after_every_step_of_every_stage_resumes_exactly(tmp_path, kind):
    overrides = [f"boltzmann={kind}", *ALL_STAGES_OVERRIDES]
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=1) >= 7
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *overrides))
    stages = filter(None, (row["train/boltzmann_stage"] for row in read_metrics_rows(tmp_path / "run")))
    assert list(map(float, stages)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_two_ranks_save_every_chain_and_resume_exactly(tmp_path):
    overrides = ["boltzmann=dbm", *ALL_STAGES_OVERRIDES, "boltzmann.chains=5", "boltzmann.restart=0"]
    overrides += ["trainer.devices=2"]
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=7) == 1
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *overrides))
    chains = load_weights(tmp_path / "run/last.ckpt")["boltzmann_machine.chains"]
    assert chains.any(1).all()
    assert len(chains.unique(dim=0)) == 5


def test_pretraining_freezes_finished_levels_and_ties_recognition_weights(tmp_path):
    overrides = ["boltzmann=dbn", *ALL_STAGES_OVERRIDES, "schedule.final=1", "schedule.warmup_steps=0"]
    first_level, pretrained, fine_tuned = (
        load_weights(run_training(tmp_path, *overrides, f"trainer.max_steps={steps}") / "last.ckpt")
        for steps in (2, 6, 8)
    )
    names = [f"boltzmann_machine.rbms.{index}.weight" for index in range(6)]
    assert [torch.equal(first_level[name], pretrained[name]) for name in names] == [True] * 2 + [False] * 4
    for name in names[:4]:
        recognition_name = name.replace("rbms", "recognition")
        assert torch.equal(pretrained[name], pretrained[recognition_name])
        assert not torch.equal(fine_tuned[name], fine_tuned[recognition_name])


def test_retrieval_exceeds_chance_after_top_level_is_pretrained(trained_run):
    early, pretrained, joint = (row for row in read_metrics_rows(trained_run) if row["val/t2i_R@10"])
    assert float(early["val/t2i_R@10"]) < 0.2  # chance is 0.1
    assert float(pretrained["val/t2i_R@10"]) > 0.2
    assert float(pretrained["val/tag_P@5"]) > float(pretrained["val/frequent_P@5"]) + 0.08
    assert float(joint["val/t2i_R@10"]) > 0.2


def test_tagging_metrics_match_tag_command_output(trained_run, tmp_path, capsys):
    metrics, examples = run_evaluation(trained_run, tmp_path)[0], read_examples(trained_run, "test")
    capsys.readouterr()
    main(["tag", str(trained_run), "--json", "--top=5", *(str(example.path) for example in examples)])
    records = json.loads(capsys.readouterr().out)
    assert [record["image"] for record in records] == [str(example.path) for example in examples]
    references = [list_content_words(example) for example in examples]
    hits = [word in words for words, record in zip(references, records, strict=True) for word in record["words"]]
    assert metrics["tag_P@5"] == pytest.approx(np.mean(hits))
    counts = Counter(word for example in read_examples(trained_run, "train") for word in list_content_words(example))
    baseline_hits = [word in words for words in references for word, _ in counts.most_common(5)]
    assert metrics["frequent_P@5"] == pytest.approx(np.mean(baseline_hits))

    main(["tag", str(trained_run), str(examples[0].path), "--json", "--top=999"])
    probabilities = list(json.loads(capsys.readouterr().out)[0]["words"].values())
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    main(["tag", str(trained_run), str(examples[0].path)])
    assert capsys.readouterr().out.startswith(f"{examples[0].path}\t{next(iter(records[0]['words']))} 0.")


def test_dream_depends_only_on_query_and_seed(trained_run):
    captioner, examples = Captioner.load(trained_run), read_examples(trained_run, "val")
    paths = [example.path for example in examples]
    arguments = (
        captioner.model.boltzmann_machine,
        captioner.checkpoint.vocabulary,
        list(captioner.extract_regions(paths)),
    )
    rng_state = torch.get_rng_state()
    frames, repeated_frames, reseeded_frames = (
        find_dream_neighbors(*arguments, "red", chains=100, seed=seed) for seed in (0, 0, 1)
    )
    assert frames == repeated_frames != reseeded_frames
    expected = [[paths[index] for index in frame] for frame in find_dream_neighbors(*arguments, "red", seed=3)]
    assert captioner.dream(paths, "red", seed=3) == expected
    assert torch.equal(rng_state, torch.get_rng_state())
    is_red = np.array(["red" in list_content_words(example) for example in examples])
    assert is_red[frames[10:]].mean() > 2.5 * is_red.mean()


def test_embed_and_dream_commands_write_output_files(trained_run, tmp_path):
    paths = [example.path for example in read_examples(trained_run, "val")[:6]]
    for path in paths:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    main(["embed", str(trained_run), *map(str, paths), "--out", str(tmp_path / "joint.npz")])
    captioner, saved = Captioner.load(trained_run), np.load(tmp_path / "joint.npz")
    assert saved["images"].tolist() == list(map(str, paths))
    expected = captioner.model.boltzmann_machine.infer_joint_layer(*captioner.extract_regions(paths))
    np.testing.assert_allclose(saved["joint"], expected.detach())

    command = ["dream", str(trained_run), str(tmp_path), "--out", str(tmp_path / "dream.gif")]
    assert "no content word" in run_failing_command(*command, "the zebra")
    assert "1 or more" in run_failing_command(*command, "red", "--steps=0")
    main([*command, "red", "circle", "--steps=3", "--top=2"])
    with Image.open(tmp_path / "dream.gif") as animation:
        assert (animation.format, animation.n_frames, animation.size) == ("GIF", 4, (396, 224))


def test_joint_projection_reads_images_only_through_frozen_machine(trained_run, tmp_path):
    overrides = [*WIDE_DBM_OVERRIDES, "projection=joint", "alignment=none", f"init_from={trained_run}"]
    overrides += ["trainer.max_epochs=1"]
    assert "freezes the machine" in run_failing_command("train", *TINY, *overrides, f"run_dir={tmp_path / 'invalid'}")
    run = run_training(tmp_path / "run", *overrides, "objectives.boltzmann.weight=0", "boltzmann.spread=2")
    actual, expected = load_weights(run / "best.ckpt"), load_weights(trained_run / "best.ckpt")
    machine_names = [name for name in expected if name.startswith("boltzmann_machine.")]
    assert machine_names
    assert all(torch.equal(actual[name], expected[name]) for name in machine_names)

    captioner = Captioner.load(run)
    (regions,) = captioner.extract_regions([example.path for example in read_examples(run, "val")])
    projection = captioner.model.generator.projection
    assert projection.whole(regions).std(0).min() > 0.01
    for rbm in captioner.model.boltzmann_machine.rbms:
        rbm.weight.zero_()
    assert projection.whole(regions).std(0).max() < 1e-5


def test_tag_command_and_joint_projection_require_boltzmann_machine(tmp_path):
    run = run_training(tmp_path / "run", "trainer.max_steps=1", "generator=none")
    assert "experiment=dbm" in run_failing_command("tag", run, read_examples(run, "val")[0].path)
    message = run_failing_command("train", *TINY, "projection=joint", f"run_dir={tmp_path / 'joint'}")
    assert "requires a trained Boltzmann machine" in message
