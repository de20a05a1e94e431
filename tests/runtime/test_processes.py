"""Multi-process jobs, with real process groups over loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from captioner.cli import main
from tests.runs import (
    TINY,
    assert_same_run,
    load_checkpoint_dict,
    read_metrics_rows,
    run_evaluation,
    run_failing_command,
    run_training,
)
from tests.runtime.cluster import find_free_port, mock_commands
from tests.training.interruption import TRAINING_STEP, train_with_interruptions

DETERMINISTIC = ["model.feature_dropout=0", "encoder.dropout=0", "generator.dropout=0", "trainer.precision=32-true"]
# One step of plain SGD, so the momentum buffers equal the gradient. Five images split unevenly over two ranks.
ONE_STEP = [
    *DETERMINISTIC,
    *("generator@describer=gru", "describer.hidden=16", "describer.dropout=0", "objectives.coherence.weight=1"),
    *("optimizer=sgd", "optimizer.lr=1", "trainer.gradient_clip_val=null", "trainer.max_steps=1"),
    "loader.batch_size=5",
]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return run_training(tmp_path_factory.mktemp("one"), *ONE_STEP)


def assert_same_gradient(run, reference):
    actual, expected = (
        load_checkpoint_dict(directory / "last.ckpt")["training"]["optimizers"][0]["state"]
        for directory in (run, reference)
    )
    assert all(state["momentum_buffer"].any() for state in expected.values())
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert float(read_metrics_rows(run)[0]["train/loss"]) == pytest.approx(
        float(read_metrics_rows(reference)[0]["train/loss"])
    )


def test_a_sweep_of_two_process_jobs_gives_the_gradient_of_one_process(tmp_path, monkeypatch, one_process):
    monkeypatch.chdir(tmp_path)
    main(["train", "--multirun", *TINY, *ONE_STEP, "trainer.devices=2", "run_dir=sweep", "seed=1,0"])
    assert sorted(path.parent.name for path in tmp_path.glob("sweep/*/best.ckpt")) == ["seed=0", "seed=1"]
    assert_same_gradient(tmp_path / "sweep/seed=0", one_process)


def test_two_torchrun_agents_train_as_two_nodes(tmp_path, one_process):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    job = ["-m", "captioner", "train", *TINY, *ONE_STEP, "trainer.num_nodes=2", f"run_dir={tmp_path}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    agents = [subprocess.Popen([*torchrun, f"--node-rank={rank}", *job], env=environment) for rank in (0, 1)]
    try:
        assert [agent.wait(180) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_same_gradient(tmp_path, one_process)


@pytest.mark.parametrize("image_count", [1, 230])
def test_evaluation_is_the_same_for_any_process_count(run, tmp_path, image_count):
    two_processes, one_process = (
        run_evaluation(
            run,
            tmp_path / str(count),
            "trainer.accelerator=cpu",
            f"trainer.devices={count}",
            f"data.test={image_count}",
        )
        for count in (2, 1)
    )
    assert two_processes[1] == one_process[1]
    assert len(two_processes[1]) == image_count
    assert two_processes[0] == one_process[0] | {
        name: pytest.approx(one_process[0][name], 1e-5) for name in ("perplexity", "calibration_error")
    }


def test_three_processes_resume_exactly_when_only_one_is_signalled(tmp_path):
    overrides = ["trainer.devices=3", "trainer.max_steps=5"]
    assert train_with_interruptions(tmp_path / "run", overrides, TRAINING_STEP, every=3) == 1
    assert_same_run(tmp_path / "run", run_training(tmp_path / "reference", *overrides))


def test_run_resumes_with_another_process_count_and_a_changed_seed_fails_on_all_ranks(tmp_path):
    overrides = [*DETERMINISTIC, "schedule.final=1", "schedule.warmup_steps=0", "optimizer=sgd"]
    run_training(tmp_path / "run", *overrides, "trainer.max_epochs=1")
    runs = (
        run_training(tmp_path / "run", *overrides, "trainer.devices=2"),
        run_training(tmp_path / "reference", *overrides),
    )
    torch.testing.assert_close(*(load_checkpoint_dict(run / "last.ckpt")["state_dict"] for run in runs))
    assert "seed: was 0" in run_failing_command(
        "train", *TINY, *overrides, "trainer.devices=2", f"run_dir={runs[0]}", "seed=1"
    )


@pytest.mark.parametrize(
    ("signal_number", "state", "requeued"),
    [(signal.SIGUSR1, "RUNNING", True), (signal.SIGUSR1, "COMPLETING", False), (signal.SIGINT, "RUNNING", False)],
)
def test_signal_saves_a_checkpoint_and_only_a_time_limit_warning_requeues(
    tmp_path, monkeypatch, signal_number, state, requeued
):
    mock_commands(
        tmp_path, monkeypatch, squeue=f"echo {state}", scontrol=f'echo "$@" > "{tmp_path}/scontrol_arguments"'
    )
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    step = getattr(*TRAINING_STEP)
    monkeypatch.setattr(*TRAINING_STEP, lambda *arguments: (signal.raise_signal(signal_number), step(*arguments))[1])
    with pytest.raises(SystemExit) as exit_info:
        run_training(tmp_path / "run")
    assert exit_info.value.code == 128 + signal_number
    assert load_checkpoint_dict(tmp_path / "run/last.ckpt")["global_step"] == 1
    assert [file.read_text() for file in tmp_path.glob("scontrol_arguments")] == ["requeue 77\n"] * requeued


def test_workers_save_and_requeue_when_sigusr1_kills_torchrun(tmp_path, monkeypatch):
    mock_commands(tmp_path, monkeypatch, squeue="echo RUNNING", scontrol=f'echo "$@" > "{tmp_path}/requeued"')
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    job = ["-m", "captioner", "train", *TINY, "trainer.max_epochs=1000", "trainer.max_time={seconds:60}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "SLURM_JOB_ID": "77"}
    command = [*torchrun, *job, f"run_dir={tmp_path / 'run'}"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as agent:
        while agent.poll() is None and not (tmp_path / "run/best.ckpt").exists():
            time.sleep(0.05)
        agent.send_signal(signal.SIGUSR1)
        stderr = agent.communicate(timeout=120)[1]  # returns once no worker holds the pipe
    assert agent.returncode == -signal.SIGUSR1, stderr
    assert "--signals-to-handle" in stderr
    assert f"Saved step {load_checkpoint_dict(tmp_path / 'run/last.ckpt')['global_step']}" in stderr
    assert "Traceback" not in stderr
    assert (tmp_path / "requeued").read_text() == "requeue 77\n"


def test_killed_jobs_end_bit_identical_to_an_uninterrupted_run():
    script = Path(__file__).parents[2] / "scripts" / "kill_and_resume.py"
    result = subprocess.run([sys.executable, script, "--trials=1", "--seed=1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("SIGKILL") == result.stdout.count("SIGTERM") == 2
    assert "bit-identical" in result.stdout
