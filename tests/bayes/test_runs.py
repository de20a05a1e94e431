"""Samplers and snapshots in runs of `captioner train`."""

import json
import math
from pathlib import Path
from statistics import fmean

import pytest
import torch

from captioner import Captioner, UserError
from captioner.bayes.snapshots import Snapshots
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.generators.ensemble import Ensemble, iterate_weighted_members
from captioner.text.vocabulary import UNKNOWN, split_words
from captioner.training.batch_schedule import BatchSchedule
from captioner.training.objectives import Objective
from captioner.training.optim.schedule import LearningRateSchedule
from tests.runs import (
    TINY,
    assert_same_run,
    build_tiny_model,
    list_options,
    load_checkpoint_dict,
    make_random_batch,
    read_metrics_rows,
    run_evaluation,
    run_failing_command,
    run_training,
)
from tests.training.interruption import TRAINING_STEP, simulate_kill, train_with_interruptions

FAST_OVERRIDES = ["decode=greedy", "decode.max_length=4", "trainer.check_val_every_n_epoch=2"]
SAMPLER_OVERRIDES = [*FAST_OVERRIDES, "optimizer=psgld", "optimizer.decay=0.5", "snapshots.every_n_epochs=0.5"]
SNAPSHOT_OVERRIDES = [*FAST_OVERRIDES, "snapshots=thinned"]


@pytest.fixture(scope="module")
def sampler_run(tmp_path_factory):
    return run_training(tmp_path_factory.mktemp("sampler_run"), *SAMPLER_OVERRIDES)


def load_snapshots(run_directory, name="best.ckpt"):
    return load_checkpoint_dict(run_directory / name)["snapshots"]


def test_killed_run_has_same_snapshots_as_uninterrupted_run(sampler_run, tmp_path):
    overrides = [*SAMPLER_OVERRIDES, "checkpoint.every_n_steps=3"]
    assert train_with_interruptions(tmp_path, overrides, TRAINING_STEP, every=5, interrupt=simulate_kill) >= 2
    assert_same_run(tmp_path, sampler_run)
    for name in ("best.ckpt", "last.ckpt"):
        assert load_snapshots(tmp_path, name)["steps"] == [4, 6, 8]
        torch.testing.assert_close(load_snapshots(tmp_path, name), load_snapshots(sampler_run, name), rtol=0, atol=0)


def test_inference_model_averages_snapshot_probabilities(tmp_path):
    overrides = [*SNAPSHOT_OVERRIDES, "schedule.final=1", "schedule.warmup_steps=0"]
    first_model = Checkpoint.load(run_training(tmp_path, *overrides, "trainer.max_epochs=1")).build_trainable_model()
    checkpoint = Checkpoint.load(run_training(tmp_path, *overrides))
    regions, captions = make_random_batch()
    regions = regions._replace(features=torch.randn(4, 3, 96).half())
    first, second = (
        model.generator(regions, captions).softmax(-1) for model in (first_model, checkpoint.build_trainable_model())
    )
    assert not torch.allclose(first, second, atol=1e-4)
    actual = checkpoint.build_inference_model().generator(regions, captions).exp()
    torch.testing.assert_close(actual, (first + second) / 2)


def test_noise_variance_is_inverse_to_training_token_count(tmp_path):
    """The unknown token never occurs, so its embedding has no gradient and changes only by the injected noise."""
    overrides = ["optimizer=sgld", "optimizer.prior_std=1e9", "model.word_std=0", "model.word_width=4000"]
    overrides += ["alignment=none", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    checkpoint = Checkpoint.load(run_training(tmp_path, *FAST_OVERRIDES, *overrides))
    examples = read_corpus(checkpoint.settings.data).split("train")
    token_count = sum(len(split_words(caption)) + 1 for example in examples for caption in example.captions)
    noise = checkpoint.build_inference_model().embeddings[0].weight[UNKNOWN].detach()
    expected_variance = 2 * checkpoint.settings.optimizer.get_option("lr") / token_count
    assert float(noise.var()) == pytest.approx(expected_variance, rel=0.1)


def test_preconditioner_is_frozen_after_burn_in(sampler_run, tmp_path):
    def read_update_counts(run_directory):
        optimizer_state = load_checkpoint_dict(run_directory / "last.ckpt")["training"]["optimizers"][0]["state"]
        return {state["update_count"] for state in optimizer_state.values()}

    unfrozen_run = run_training(tmp_path, *SAMPLER_OVERRIDES, "optimizer.freeze=false", "trainer.max_steps=4")
    assert read_update_counts(sampler_run) == {2}
    assert read_update_counts(unfrozen_run) == {4}


def test_budget_limits_snapshot_count_when_run_is_extended(sampler_run, tmp_path):
    snapshot_bytes = sum(stack[0].nbytes for stack in load_snapshots(sampler_run)["weights"].values())
    overrides = [*SAMPLER_OVERRIDES, f"snapshots.budget_mb={3 * 2.5 * snapshot_bytes / 1e6}"]
    assert load_snapshots(run_training(tmp_path, *overrides))["steps"] == [4, 8]
    assert load_snapshots(run_training(tmp_path, *overrides, "trainer.max_epochs=3"))["steps"] == [8, 12]
    size_difference = (sampler_run / "best.ckpt").stat().st_size - (tmp_path / "best.ckpt").stat().st_size
    assert size_difference == pytest.approx(snapshot_bytes, rel=0.05)


def test_burn_in_scores_do_not_select_best_checkpoint_or_stop_early(tmp_path):
    overrides = ["optimizer.lr=0", "checkpoint.monitor=perplexity", "early_stopping.patience=1"]
    run_training(tmp_path, *SNAPSHOT_OVERRIDES, *overrides, "snapshots.burn_in=0.8", "trainer.val_check_interval=2")
    assert load_snapshots(tmp_path)["steps"] == [8]


def test_evaluation_matches_validation_and_writes_uncertainty(sampler_run, tmp_path):
    metrics, predictions = run_evaluation(sampler_run, tmp_path, "split=val")
    assert metrics["perplexity"] == pytest.approx(float(read_metrics_rows(sampler_run)[-1]["val/perplexity"]))
    records = json.loads((tmp_path / "uncertainty.json").read_text())
    assert [(record["image_id"], " ".join(word["word"] for word in record["words"])) for record in records] == [
        (prediction["image_id"], prediction["caption"]) for prediction in predictions
    ]
    for source in ("data", "model"):
        assert 0 < metrics[f"{source}_uncertainty"] == pytest.approx(fmean(record[source] for record in records))
    paths = [image["path"] for image in json.loads((tmp_path / "references.json").read_text())["images"]]
    assert all(Path(path).is_absolute() for path in paths)
    assert Captioner.load(sampler_run).caption(paths) == [prediction["caption"] for prediction in predictions]

    overrides = [f"init_from={sampler_run}", "optimizer.lr=0", "trainer.max_steps=1"]
    single_run = run_training(tmp_path / "single", *FAST_OVERRIDES, *overrides)
    state_dicts = [load_checkpoint_dict(run / "best.ckpt")["state_dict"] for run in (single_run, sampler_run)]
    torch.testing.assert_close(*state_dicts)
    metrics, _ = run_evaluation(single_run, tmp_path)
    assert 0 < metrics["calibration_error"] < 1
    assert "model_uncertainty" not in metrics
    assert not (tmp_path / "uncertainty.json").exists()
    ensemble = Captioner.load([sampler_run, single_run]).model.generator
    assert [weight for weight, _ in iterate_weighted_members(ensemble)] == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2])


@pytest.mark.parametrize("kind", list_options("generator"))
def test_snapshots_restore_generator_weights_and_share_frozen_parameters(kind):
    generator = build_tiny_model(f"generator={kind}", "model.freeze_word_vectors=true").generator
    batch, snapshots, probabilities = make_random_batch(), Snapshots([], {}), []
    for step in range(3):
        for parameter in generator.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        snapshots = snapshots.append_snapshot(step, generator, max_count=2)
        probabilities.append(generator(*batch).softmax(-1))
    ensemble = Ensemble(snapshots.build_modules(generator))
    torch.testing.assert_close(ensemble(*batch).exp(), (probabilities[1] + probabilities[2]) / 2)
    frozen_parameters = {parameter for parameter in generator.parameters() if not parameter.requires_grad}
    assert frozen_parameters <= set(ensemble.parameters())


def test_mismatched_snapshots_are_rejected(sampler_run):
    checkpoint = Checkpoint.load(sampler_run)
    checkpoint.snapshots.weights.popitem()
    with pytest.raises(UserError, match="snapshots do not fit"):
        checkpoint.build_inference_model()


class RankDifferenceProbe(Objective):
    """Logs the number of weights that differ between two ranks."""

    def __call__(self, model, step):
        weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        first_weights, second_weights = step.distributed.all_gather_object(weights)
        step.logged["difference_count"] = float((first_weights != second_weights).sum())
        return weights.new_zeros(())


def test_two_ranks_keep_identical_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    overrides = ["+objectives.probe.kind=tests.bayes.test_runs.RankDifferenceProbe", "+objectives.probe.weight=1"]
    overrides += ["optimizer@aligner_optimizer=sgfs", "trainer.devices=2"]
    rows = read_metrics_rows(run_training(tmp_path, *SAMPLER_OVERRIDES, *overrides))
    assert [row["train/difference_count"] for row in rows if row["train/loss"]] == ["0.0"] * 8


def test_polynomial_and_cyclical_schedules_match_closed_forms():
    batch_schedule = BatchSchedule(40, compose("train", [*TINY, "trainer.max_epochs=250"]))
    offset = batch_schedule.total_steps / (100 ** (1 / 0.55) - 1)
    polynomial = LearningRateSchedule(batch_schedule, 0, 0.01, gamma=0.55)
    expected = [offset**0.55 * (offset + step) ** -0.55 for step in range(1000)]
    assert [polynomial(step) for step in range(1000)] == pytest.approx(expected)
    assert polynomial(999) == pytest.approx(0.01, rel=0.01)
    cyclical = LearningRateSchedule(batch_schedule, 0, 0.0, cycle_epochs=2)
    expected_cycle = [(1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert [cyclical(step) for step in range(24)] == pytest.approx(expected_cycle * 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.temperature=-1", "temperature must be 0 or more"),
        ("optimizer.bias_prior_std=0", "must be above 0"),
        ("snapshots.burn_in=100", "under 1"),
        ("snapshots.every_n_epochs=often", "must be a number"),
        ("snapshots.budget_mb=0.001", "Raise snapshots.budget_mb"),
        ("generator=none", "Choose a generator"),
        ("finetune.stages=1", "finetune.stages=0"),
        ("averaging.decay=0.9", "averaging.decay=null"),
        ("objectives.caption.weight=0", "likelihood"),
        ("++schedule.gamma=0.55", "final above 0"),
    ],
)
def test_invalid_sampler_configs_are_rejected(tmp_path, override, message):
    assert message in run_failing_command("train", *TINY, f"run_dir={tmp_path}", "optimizer=sgld", override)
