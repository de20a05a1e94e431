"""How tasks find each other, and what they do when a peer or their launcher is absent."""

import os
import pty
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from captioner.errors import UserError
from captioner.runtime import network, rendezvous, signals, torchrun
from captioner.runtime.distributed import DistributedContext
from captioner.runtime.rendezvous import Launch, find_launch, join_tasks
from tests.runtime.cluster import find_free_port, mock_commands

SRUN_VARIABLES = {
    **{"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "node[3-4]", "SLURM_STEP_NUM_TASKS": "4"},
    **{"SLURM_PROCID": "0", "SLURM_NODEID": "0"},
}


@pytest.fixture(autouse=True)
def isolate_stores(monkeypatch):
    monkeypatch.setattr(rendezvous, "_stores", {})


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def join_job(index, count, port, description=None):
    with join_tasks(Launch("srun", index, count, "0", "127.0.0.1", port), description) as result:
        return result


def test_srun_variables_describe_the_launch_unless_torchrun_runs_inside_it(monkeypatch):
    set_variables(monkeypatch, SRUN_VARIABLES | {"SLURM_PROCID": "3", "SLURM_NODEID": "1"})
    assert find_launch(1) == Launch("srun", 3, 4, "1", "node3", 15112)
    set_variables(monkeypatch, {"TORCHELASTIC_RUN_ID": "x", "RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"})
    set_variables(monkeypatch, {"GROUP_RANK": "2", "MASTER_ADDR": "node4", "MASTER_PORT": "29500"})
    assert find_launch(1) == Launch("torchrun", 5, 8, "2", "node4", 29500)


@pytest.mark.parametrize(("node_rank", "message"), [(None, "set NODE_RANK"), ("x", "'x'"), ("2", "from 0 to 1")])
def test_invalid_node_rank_is_refused(monkeypatch, node_rank, message):
    set_variables(monkeypatch, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"})
    set_variables(monkeypatch, {"NODE_RANK": node_rank} if node_rank else {})
    with pytest.raises(UserError, match=message):
        find_launch(2)


@pytest.mark.parametrize(
    ("has_job_control", "has_terminal", "task_count"),
    [(True, True, 1), (False, True, 4), (True, False, 4)],
    ids=["typed at a prompt", "run by every task", "nested srun"],
)
def test_command_at_an_srun_prompt_has_no_peers(monkeypatch, has_job_control, has_terminal, task_count):
    descriptors = pty.openpty()
    stdin = descriptors[1] if has_terminal else subprocess.DEVNULL
    # A shell with job control is in another process group than its commands.
    with subprocess.Popen(["sleep", "60"], stdin=stdin, process_group=0 if has_job_control else None) as task:
        try:
            set_variables(monkeypatch, SRUN_VARIABLES | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task.pid)})
            assert find_launch(1).task_count == task_count
        finally:
            task.kill()
            for descriptor in descriptors:
                os.close(descriptor)


@pytest.mark.parametrize(("step", "task_count"), [("batch", 1), ("0", 4)])
def test_batch_script_ignores_the_step_that_submitted_it(monkeypatch, step, task_count):
    set_variables(monkeypatch, SRUN_VARIABLES | {"SLURM_TASK_PID": str(os.getpid())})
    daemon = SimpleNamespace(cmdline=lambda: ["slurmstepd:", f"[7.{step}]"])
    monkeypatch.setattr(psutil.Process, "parent", lambda process: daemon)
    assert find_launch(1).task_count == task_count


def test_successive_jobs_on_one_port_get_their_own_descriptions_and_stores():
    port, addresses = find_free_port(), set()
    rendezvous._open_store(Launch("srun", 0, 3, "0", "127.0.0.1", port), 1)

    def run_jobs(index):
        return [join_job(index, 3, port, f"{job}{index}") for job in "ab"]

    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(run_jobs, range(3)):
            assert [descriptions for descriptions, _ in results] == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
            addresses |= {address for _, address in results}
    assert len(addresses) == 2


@pytest.mark.parametrize(("index", "absent"), [(0, "task 1, 2 of 3"), (1, "task 0 at 127.0.0.1")])
def test_absent_task_is_named_after_the_timeout(monkeypatch, index, absent):
    monkeypatch.setattr(rendezvous, "_START_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UserError, match=f"for {absent}"):
        join_job(index, 3, find_free_port())


@pytest.mark.parametrize("index", [0, 1])
def test_sigterm_stops_the_wait_for_peers(monkeypatch, index):
    monkeypatch.setattr(rendezvous, "_CANCEL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(rendezvous, "_START_TIMEOUT_SECONDS", 10)
    with signals.defer_signals():
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(signals.Interrupted) as raised:
            join_job(index, 2, find_free_port())
    assert raised.value.signal == signal.SIGTERM


def test_sigterm_stops_the_wait_for_a_rank_that_has_died(monkeypatch):
    monkeypatch.setattr(rendezvous, "_CANCEL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(rendezvous, "_START_TIMEOUT_SECONDS", 0.3)
    store = torch.distributed.HashStore()
    first, second = (DistributedContext(torch.device("cpu"), rank, 2) for rank in (0, 1))
    with signals.defer_signals():
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(signals.Interrupted):
            rendezvous.wait_for_ranks(store, first, is_worker=False)
    with pytest.raises(UserError, match="1 of 2 ranks"):  # the cancelled rank no longer counts as present
        rendezvous.wait_for_ranks(store, second, is_worker=False)


def test_port_that_is_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match="MASTER_PORT"):
        join_job(0, 2, server.getsockname()[1])


@pytest.mark.parametrize(
    ("is_reachable", "configured", "expected"), [(False, None, "eth1"), (True, None, None), (False, "ib0", "ib0")]
)
def test_gloo_uses_the_interface_that_reaches_a_peer(monkeypatch, is_reachable, configured, expected):
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "192.0.2.1"}
    entries = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(network, "find_source_address", {"192.0.2.2": "192.0.2.1"}.get)
    monkeypatch.setattr(network, "_is_hostname_reachable", lambda: is_reachable)
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": configured} if configured else {})
    network.select_gloo_interface(["192.0.2.2"])
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_loopback_is_not_an_address_for_peers(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    assert network.find_source_address("127.0.1.1") is None
    assert not network._is_hostname_reachable()


def test_exit_of_the_torchrun_agent_acts_as_sigusr1(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "x")
    monkeypatch.setattr(torchrun, "_POLL_SECONDS", 0.01)
    with signals.defer_signals(), torchrun.watch_agent():
        time.sleep(0.05)
        assert signals.get_pending_signal() is None
        monkeypatch.setattr(os, "getppid", lambda: -1)
        deadline = time.monotonic() + 10
        while not signals.get_pending_signal() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert signals.get_pending_signal() == signal.SIGUSR1


@pytest.mark.parametrize(
    ("gpus", "probe_exit_code", "expected"),
    [("0,1", 0, ["bound", "--gres-flags=allow-task-sharing"]), ("0,1", 1, []), ("", 0, ["bound"])],
)
def test_sbatch_recipe_lets_tasks_reach_each_others_gpus(tmp_path, monkeypatch, gpus, probe_exit_code, expected):
    srun = f'[ "$2" = --version ] && exit {probe_exit_code}; shift; echo ${{SLURM_GPUS_PER_TASK:+bound}} "$@"'
    mock_commands(tmp_path, monkeypatch, srun=srun)
    set_variables(monkeypatch, {"SLURM_JOB_GPUS": gpus, "SLURM_GPUS_PER_TASK": "1"})
    recipe = Path(__file__).parents[2] / "scripts" / "train.sbatch"
    arguments = subprocess.run(["bash", recipe, "seed=1"], capture_output=True, text=True, check=True).stdout.split()
    assert arguments == [*expected, "captioner", "train", "trainer=ddp", "seed=1"]
