"""Loggers, against a mock service. The tests with the real packages use local files, and are skipped without them."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
from pytorch_lightning import Callback

from captioner.training.run import tracker
from tests.runs import TINY, read_metrics_rows, run_failing_command, run_training
from tests.training.interruption import TRAINING_STEP, simulate_kill, train_with_interruptions

FAST_OVERRIDES = ["decode=greedy", "decode.max_length=2", "alignment=none", "checkpoint.every_n_steps=3"]


@pytest.fixture(autouse=True)
def disable_network(monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def service(monkeypatch):
    class MockService:
        runs, failing_step, experiment = defaultdict(list), None, None

        def __init__(self, run_directory, run_id, **options):
            self.version = run_id or f"run {len(self.runs)}"

        def log_metrics(self, values, step):
            if step == self.failing_step:
                raise ConnectionError("unavailable")
            self.runs[self.version].append((step, next(iter(values)).partition("/")[0]))

        def log_hyperparams(self, settings):
            self.runs[self.version].append(settings["seed"])

        def save(self):
            pass

        def finalize(self, status):
            MockService.status = status

    monkeypatch.setattr(tracker, "find_spec", lambda name: name)
    monkeypatch.setattr(tracker, "_build_logger", MockService)
    return MockService


def list_expected_calls(epoch_count):
    """Return the seed, which `log_hyperparams` records, and then the step and stage of each `log_metrics` call."""
    steps = range(1, 4 * epoch_count + 1)
    return [0, *((step, stage) for step in steps for stage in ("train", "val") if stage == "train" or step % 4 == 0)]


def test_killed_run_resumes_the_same_remote_run_without_duplicate_steps(tmp_path, service):
    assert (
        train_with_interruptions(
            tmp_path, [*FAST_OVERRIDES, "logger=mlflow", "logger.tracking_uri=x"], TRAINING_STEP, 4, simulate_kill
        )
        >= 1
    )
    assert (service.runs, service.status) == ({"run 0": list_expected_calls(2)}, "success")


def test_logger_added_on_resume_and_logger_after_an_outage_receive_the_missing_steps(tmp_path, service, capsys):
    run_training(tmp_path, *FAST_OVERRIDES, "trainer.max_epochs=1")
    service.failing_step = 6
    run_training(tmp_path, *FAST_OVERRIDES, "logger=wandb")
    assert "Logging to wandb failed" in capsys.readouterr().err
    service.failing_step = None
    run_training(tmp_path, *FAST_OVERRIDES, "logger=wandb", "trainer.max_epochs=3")
    assert service.runs == {"run 0": list_expected_calls(3)}


def test_missing_package_or_tracking_uri_is_rejected_before_training(tmp_path, monkeypatch):
    command = ["train", *TINY, f"run_dir={tmp_path / 'run'}"]
    monkeypatch.setattr(tracker, "find_spec", lambda name: name == "mlflow" or None)
    assert "captioner[wandb]" in run_failing_command(*command, "logger=wandb")
    assert "MLFLOW_TRACKING_URI" in run_failing_command(*command, "logger=mlflow")
    assert not (tmp_path / "run").exists()


def test_mlflow_holds_one_run_with_each_step_once(tmp_path, monkeypatch):
    mlflow, store = pytest.importorskip("mlflow"), (tmp_path / "store").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    assert (
        train_with_interruptions(tmp_path / "run", [*FAST_OVERRIDES, "logger=mlflow"], TRAINING_STEP, 4, simulate_kill)
        >= 1
    )
    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("captioner").experiment_id])
    assert [point.step for point in client.get_metric_history(run.info.run_id, "train/loss")] == list(range(1, 9))
    assert (run.info.status, run.data.params["model.width"]) == ("FINISHED", "32")


def test_every_job_passes_the_same_id_to_wandb(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert (
        train_with_interruptions(
            tmp_path / "run", [*FAST_OVERRIDES, "logger=wandb", "logger.mode=offline"], TRAINING_STEP, 4, simulate_kill
        )
        >= 1
    )
    (record,) = json.loads((tmp_path / "run" / tracker.TRACKER).read_text()).values()
    assert {path.name for path in tmp_path.glob("run/wandb/offline-*/*.wandb")} == {f"run-{record['id']}.wandb"}
    assert wandb.run is None


class ExperimentProbe(Callback):
    def on_train_end(self, trainer, pl_module):
        Path("experiments.json").write_text(
            json.dumps([type(logger.experiment).__name__ for logger in trainer.loggers[1:]])
        )


def test_several_loggers_of_any_class_each_receive_every_step(tmp_path, monkeypatch):
    mlflow, store = pytest.importorskip("mlflow"), (tmp_path / "store").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.chdir(tmp_path)
    overrides = [
        *FAST_OVERRIDES,
        "logger=[csv,mlflow]",
        f"logger.mlflow.tracking_uri='{store}'",
        "callbacks=lr_monitor",
    ]
    overrides.append(f"+callbacks.probe.kind={__name__}.ExperimentProbe")
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, 6, simulate_kill) == 1
    rows = read_metrics_rows(tmp_path / "run/csv/version_1")
    assert [int(row["step"]) for row in rows if row["train/loss"]] == list(range(1, 9))
    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("captioner").experiment_id])
    points = client.get_metric_history(run.info.run_id, "lr-CombinedOptimizer/pg1")
    assert [point.step for point in points] == list(range(1, 9))
    assert json.loads(Path("experiments.json").read_text()) == ["ExperimentWriter", "MlflowClient"]


def test_class_that_is_not_a_logger_is_rejected(tmp_path):
    assert "logger.kind must be" in run_failing_command(
        "train", *TINY, f"run_dir={tmp_path}", "logger.kind=torch.nn.ReLU"
    )
