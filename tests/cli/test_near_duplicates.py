"""Resized and re-encoded copies in `check`, `train`, `evaluate` and `export`."""

import json

import pytest

from captioner.cli import main
from captioner.config.composition import compose, compose_command
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.evaluation.grounding import score_grounding
from captioner.grounding.ground_truth import GroundTruthImage, GroundTruthPhrase
from captioner.inference.captioner import Captioner
from captioner.storage.digests import compute_digest
from captioner.training.run.data import load_run_data
from tests.data.photos import save_photo, write_photos_with_copies
from tests.runs import TINY, load_checkpoint_dict, run_evaluation, run_training


@pytest.fixture
def data_options(tmp_path):
    root = write_photos_with_copies(tmp_path / "photos", 24, 12)
    return ["data=folder", f"data.root={root}", "data.val_share=0.25", "data.test_share=0.25"]


def test_check_counts_copies_once(data_options, capsys):
    main(["check", *TINY, *data_options, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["distinct_images"], report["identical_across_splits"]) == (36, 24, [])


@pytest.mark.parametrize("has_hashes", [True, False], ids=["export", "checkpoint without hashes"])
def test_copies_in_another_data_set_are_excluded(data_options, tmp_path, monkeypatch, has_hashes):
    if not has_hashes:
        monkeypatch.setattr("captioner.data.image_split.build_identifiers", lambda _, digests: set(digests))
    model_path = run = run_training(tmp_path / "run", *data_options, "trainer.max_steps=1")
    trained_seeds = {
        int(example.id[1:3])
        for example in read_corpus(load_checkpoint_dict(run / "last.ckpt")["config"]["data"]).split("train")
    }
    for seed in range(30):
        save_photo(tmp_path / f"other/test/{seed}.webp", seed, 0.7, 80).with_suffix(".txt").write_text("a pattern")
    if has_hashes:
        main(["export", str(run), str(model_path := tmp_path / "export")])
        (tmp_path / "photos").rename(tmp_path / "moved")
    metrics, predictions = run_evaluation(model_path, tmp_path / "out", "data=folder", f"data.root={tmp_path}/other")
    assert {record["image_id"] for record in predictions} == {f"test/{n}.webp" for n in set(range(30)) - trained_seeds}
    assert metrics["left_out_as_trained_on"] == len(trained_seeds) > 0


def test_ground_excludes_copies(data_options, tmp_path):
    run = run_training(
        tmp_path / "run", *data_options, "data.val_share=0", "trainer.limit_val_batches=0", "trainer.max_steps=1"
    )
    trained_id = read_corpus(load_checkpoint_dict(run / "last.ckpt")["config"]["data"]).split("train")[0].id
    paths = [save_photo(tmp_path / f"boxes/{seed}.jpg", seed, 0.6) for seed in (int(trained_id[1:3]), 100, 101)]
    ground_truth = [
        GroundTruthImage(path, ("a pattern",), (GroundTruthPhrase(0, 0, 2, ((0, 0, 50, 50),)),), ()) for path in paths
    ]
    *_, context = score_grounding(Captioner.load(run), ground_truth, with_captions=False)
    assert (context["images"], context["left_out_as_trained_on"]) == (2, 1)


def test_validation_excludes_copies_and_the_fingerprint_does_not(tmp_path):
    for name, seed, scale in [("train/a", 0, 1), ("val/b", 1, 1), ("val/c", 0, 0.5)]:
        save_photo(tmp_path / f"{name}.jpg", seed, scale).with_suffix(".txt").write_text("a pattern")
    data = load_run_data(*compose_command("train", [*TINY, "data=folder", f"data.root={tmp_path}"]))
    assert [example.id for example in data.validation.examples] == ["val/b.jpg"]
    assert data.run_directory.fingerprint == compute_digest(
        [data.train.fingerprint, Split.from_corpus(data.corpus, "val").fingerprint]
    )


def test_a_run_on_the_previous_split_resumes_and_is_scored_on_unseen_photos(data_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("captioner.data.reading.keep_copies_together", lambda corpus: corpus)
        patch.setattr("captioner.data.image_split.build_identifiers", lambda _, digests: set(digests))
        main(["train", *TINY, *data_options, "trainer.max_steps=1"])
        trained_ids = [example.id for example in read_corpus(compose("train", data_options).data).split("train")]
    main(["train", *TINY, *data_options, "trainer.max_steps=2"])
    (run,) = (tmp_path / "runs").iterdir()
    assert load_checkpoint_dict(run / "last.ckpt")["global_step"] == 2
    metrics, predictions = run_evaluation(run, tmp_path / "out")
    assert {record["image_id"][:3] for record in predictions}.isdisjoint(name[:3] for name in trained_ids)
    assert metrics["left_out_as_trained_on"] > 0
