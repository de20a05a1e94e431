"""An interrupted run resumes exactly, and a run directory is protected from other runs."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from captioner.cli import main
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.evaluation.evaluator import Evaluator
from captioner.registry import get_factories
from captioner.storage.locks import try_lock
from captioner.training.run.progress import Progress
from tests.runs import (
    TINY,
    add_tiny_pretrained_overrides,
    assert_same_run,
    list_options,
    load_checkpoint_dict,
    read_metrics_rows,
    run_failing_command,
    run_training,
)
from tests.training.interruption import TRAINING_STEP, send_sigterm, simulate_kill, train_with_interruptions

VARIANTS = [
    *(
        f"{group}={name}"
        for group in ("optimizer", "generator", "encoder", "alignment")
        for name in list_options(group)
    ),
    "optimizer=rmsprop optimizer@aligner_optimizer=sgd model.share=false",
    "alignment.tau=0.5 loader.workers=2 ranking_loss=contrastive",
    "objectives.caption.scheduled_sampling=0.9 averaging.decay=0.9",
    "objectives.self_critical.weight=1 generator=lstm",
    "generator@describer=gru describer.hidden=16 objectives.regions.tau=0.1 objectives.regions.candidates=2",
    "objectives.coherence.weight=1",
    "boltzmann=dbm boltzmann.hidden=8 boltzmann.joint=8 objectives.boltzmann.pretraining=[0.5,0.5,0.5]",
    "finetune.stages=2 averaging.decay=0.5 loader.workers=1",
    "trainer.accumulate_grad_batches=2 loader.batch_size=5",
    "trainer.val_check_interval=3 trainer.max_steps=7 trainer.precision=32-true",
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_interrupted_run_equals_an_uninterrupted_one(tmp_path, variant):
    assert train_with_interruptions(tmp_path / "run", variant.split(), TRAINING_STEP, every=3) >= 2
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", *variant.split()))


def test_the_variants_cover_every_objective_and_optimizer():
    configs = [compose("train", [*TINY, *add_tiny_pretrained_overrides(variant.split())]) for variant in VARIANTS]
    specs = [spec for config in configs for spec in config.objectives.get_objectives().values()]
    objectives = {spec.kind for spec in specs if spec.weight}
    assert any(config.describer is not None for config in configs)  # without which its objective is dropped
    assert objectives == get_factories("objective").keys()
    assert {config.optimizer.kind for config in configs} == get_factories("optimizer").keys()


@pytest.mark.parametrize(
    ("method", "every", "interrupt"),
    [
        (TRAINING_STEP, 1, send_sigterm),
        (TRAINING_STEP, 4, simulate_kill),
        ((Evaluator, "compute_scores"), 2, send_sigterm),
        ((Progress, "record_validation"), 2, simulate_kill),
    ],
)
def test_an_interruption_leaves_no_gap_or_duplicate_in_the_logs(tmp_path, method, every, interrupt):
    assert train_with_interruptions(tmp_path / "run", ["checkpoint.every_n_steps=2"], method, every, interrupt) > 0
    assert_same_run(tmp_path / "run", run_training(tmp_path / "uninterrupted", "loader.workers=3"))
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 9))
    assert [event.step for event in events.Scalars("val/CIDEr")] == [4, 8]
    assert len(events.Tensors("val/samples/text_summary")) == 2


def test_early_stopping_keeps_its_count_across_interruptions(tmp_path, capsys):
    overrides = ["optimizer.lr=0", "early_stopping.patience=2", "trainer.max_epochs=9"]
    train_with_interruptions(tmp_path, overrides, TRAINING_STEP, every=3)
    assert [load_checkpoint_dict(tmp_path / name)["global_step"] for name in ("best.ckpt", "last.ckpt")] == [4, 12]
    run_training(tmp_path, *overrides)
    assert "already finished" in capsys.readouterr().err


def test_every_n_minutes_saves_progress_before_a_kill(tmp_path):
    assert (
        train_with_interruptions(
            tmp_path, ["checkpoint.every_n_minutes=0"], TRAINING_STEP, every=3, interrupt=simulate_kill
        )
        == 3
    )


def test_a_finished_run_is_unchanged_until_max_epochs_is_raised(tmp_path, capsys):
    saved, rows = (run_training(tmp_path) / "last.ckpt").read_bytes(), read_metrics_rows(tmp_path)
    run_training(tmp_path, "loader.workers=1")
    assert "already finished" in capsys.readouterr().err
    assert (tmp_path / "last.ckpt").read_bytes() == saved
    run_training(tmp_path, "trainer.max_epochs=4")
    assert read_metrics_rows(tmp_path)[: len(rows)] == rows
    assert float(read_metrics_rows(tmp_path)[len(rows)]["train/lr"]) == pytest.approx(
        compose("train", TINY).optimizer.get_option("lr") / 2
    )
    assert load_checkpoint_dict(tmp_path / "last.ckpt")["global_step"] == 16


def test_a_different_run_is_rejected_with_the_differing_keys(tmp_path):
    saved = (run_training(tmp_path) / "last.ckpt").read_bytes()
    message = run_failing_command(
        "train", *TINY, f"run_dir={tmp_path}", "seed=1", "model.width=8", "data.seed=1", "loader.workers=1"
    )
    assert [line.split(":")[0].strip() for line in message.splitlines()[1:-1]] == ["data", "model.width", "seed"]
    assert (tmp_path / "last.ckpt").read_bytes() == saved
    (tmp_path / "last.ckpt").unlink()
    assert "would overwrite its best.ckpt" in run_failing_command("train", *TINY, f"run_dir={tmp_path}")


def test_data_is_identified_by_its_content(tmp_path, capsys):
    root = tmp_path / "original"
    (root / "images").mkdir(parents=True)
    examples = read_corpus(compose("train", TINY).data).examples
    for example in examples:
        shutil.copy(example.path, root / "images" / f"{example.split}-{example.path.name}")
    records = [
        {"filename": f"{e.split}-{e.path.name}", "split": e.split, "sentences": [{"raw": c} for c in e.captions]}
        for e in examples
    ]
    (root / "dataset_own.json").write_text(json.dumps({"dataset": "own", "images": records}))
    command = ["train", "data=karpathy", "backbone=untrained", "regions=whole", f"run_dir={tmp_path / 'run'}"]
    command.append("trainer.max_epochs=1")
    main([*command, f"data.root={root}"])
    moved = shutil.move(root, tmp_path / "moved")
    main([*command, f"data.root={moved}"])
    assert "already finished" in capsys.readouterr().err
    Image.new("RGB", (9, 9)).save(moved / "images" / records[0]["filename"])
    assert "data: its images or captions" in run_failing_command(*command, f"data.root={moved}")


def test_the_default_run_directory_is_derived_from_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for overrides, expected_run_count in [
        ([], 1),
        (["loader.workers=1", "trainer.max_epochs=3"], 1),
        (["seed=1"], 2),
        (["data.seed=1"], 3),
        (["--multirun", "trainer.max_epochs=1,2"], 5),
    ]:
        main(["train", *TINY, *overrides])
        assert len(list(Path("runs").glob("*/last.ckpt"))) == expected_run_count


def test_init_from_starts_a_new_run_from_the_weights(run, tmp_path):
    overrides = [f"init_from={run}", "model.width=64", "optimizer.lr=0", "data.seed=5"]
    source = load_checkpoint_dict(run / "best.ckpt")
    new = load_checkpoint_dict(run_training(tmp_path / "new", *overrides) / "last.ckpt")
    torch.testing.assert_close(new["state_dict"], source["state_dict"])
    assert (new["global_step"], new["vocabulary"]) == (8, source["vocabulary"])
    assert set(new["trained_on"].split()) > set(source["trained_on"].split())
    assert "another model" in run_failing_command("train", *TINY, f"run_dir={tmp_path / 'other'}", f"init_from={run}")


def test_a_full_disk_is_an_error_and_the_last_checkpoint_survives(tmp_path, monkeypatch):
    saved, sync = (run_training(tmp_path) / "last.ckpt").read_bytes(), os.fsync

    def sync_or_fail(descriptor):
        if os.fstat(descriptor).st_size > 50_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_or_fail)
    assert "No space left" in run_failing_command("train", *TINY, f"run_dir={tmp_path}", "trainer.max_epochs=3")
    assert (tmp_path / "last.ckpt").read_bytes() == saved
    assert not list(tmp_path.glob(".*.partial"))


def test_two_jobs_cannot_share_a_run_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("captioner.training.run.directory._LOCK_TIMEOUT_SECONDS", 0)
    with try_lock(tmp_path / ".lock"):
        assert "Another job" in run_failing_command("train", *TINY, f"run_dir={tmp_path}")
    assert not (tmp_path / "last.ckpt").exists()
