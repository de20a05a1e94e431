"""Train on two nodes, kill one in mid-step, resume with another process count, and compare with one process.

    sudo python scripts/check_two_nodes.py

The nodes are two network namespaces of this machine, joined by a veth pair, so this needs root and iproute2. No
interface is configured for gloo. The first node knows itself only by a loopback address, as a Debian host does.
"""

import csv
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, and routed only between the two namespaces
KILL_STEP, SAVE_INTERVAL, TOTAL_STEPS = 10, 4, 20
TIMEOUT_SECONDS = 600
# Dropout depends on the process count, and Adam would amplify the rounding of near-zero gradients.
OVERRIDES = [
    *("experiment=tiny", "trainer.accelerator=cpu", "trainer.precision=32-true", "optimizer=sgd", "optimizer.lr=0.1"),
    *("model.feature_dropout=0", "encoder.dropout=0", "generator.dropout=0", "trainer.log_every_n_steps=1"),
    *(f"trainer.max_steps={TOTAL_STEPS}", f"checkpoint.every_n_steps={SAVE_INTERVAL}", "trainer.max_epochs=-1"),
]
COMMAND = [sys.executable, "-m", "captioner", "train", *OVERRIDES]


class KillNode(Callback):
    """Kills every process of the second node between the forward and backward passes that follow `KILL_STEP`."""

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if os.environ["NODE_RANK"] == "1" and trainer.global_step == KILL_STEP:
            os.killpg(0, signal.SIGKILL)


def run_ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def create_namespaces() -> Iterator[list[str]]:
    """Yield the names of two connected network namespaces, and delete them afterwards."""
    names = [f"captioner-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for name in names:
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns delete {name}")
        run_ip(f"-n {names[0]} link add veth0 type veth peer name veth1 netns {names[1]}")
        for index, name in enumerate(names):
            run_ip(f"-n {name} address add {ADDRESSES[index]}/24 dev veth{index}")
            run_ip(f"-n {name} link set veth{index} up")
            run_ip(f"-n {name} link set lo up")
        yield names


def run_nodes(
    namespaces: Sequence[str], directory: Path, process_counts: Sequence[int], *overrides: str
) -> list[tuple[int, str, float]]:
    """Train with `process_counts` ranks on the nodes, and return each node's exit code, log and time of exit."""
    log_paths = [directory / f"node-{index}.log" for index in range(2)]
    with ExitStack() as stack:
        nodes = []
        for index, namespace in enumerate(namespaces):
            variables = {"NODE_RANK": str(index), "MASTER_ADDR": ADDRESSES[0] if index else "127.0.0.1"}
            command = ["ip", "netns", "exec", namespace, *COMMAND, f"run_dir={directory / 'run'}", *overrides]
            node = subprocess.Popen(
                [*command, "trainer.num_nodes=2", f"trainer.devices={process_counts[index]}"],
                env=os.environ | variables | {"MASTER_PORT": "29500"},
                stderr=stack.enter_context(log_paths[index].open("w")),
                start_new_session=True,
            )
            stack.callback(node.kill)
            nodes.append(node)
        exits = [(node.wait(TIMEOUT_SECONDS), time.monotonic()) for node in reversed(nodes)][::-1]
    return [(code, path.read_text(), exit_time) for (code, exit_time), path in zip(exits, log_paths, strict=True)]


def read_losses(run_directory: Path) -> list[tuple[int, float]]:
    with (run_directory / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row["train/loss"])) for row in csv.DictReader(file) if row["train/loss"]]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the nodes and namespaces are removed
    with tempfile.TemporaryDirectory() as scratch_directory, create_namespaces() as namespaces:
        directory = Path(scratch_directory)
        search_path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.getenv("PYTHONPATH")]))
        os.environ.update(CAPTIONER_CACHE=str(directory / "cache"), OMP_NUM_THREADS="1", PYTHONPATH=search_path)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)

        survivor, killed = run_nodes(namespaces, directory, (2, 2), "+callbacks.kill.kind=check_two_nodes.KillNode")
        assert killed[0] == -signal.SIGKILL, killed[1]
        assert survivor[0] == 1, survivor[1]
        assert "has lost its connection" in survivor[1], survivor[1]
        delay = survivor[2] - killed[2]
        print(f"2 + 2 processes: node 1 killed in step {KILL_STEP + 1}; node 0 exited {delay:.1f} s later")

        results = run_nodes(namespaces, directory, (1, 2))
        saved_step = KILL_STEP // SAVE_INTERVAL * SAVE_INTERVAL
        assert [code for code, _, _ in results] == [0, 0], results
        assert f"Resuming from step {saved_step} " in results[0][1], results[0][1]
        print(f"1 + 2 processes: resumed from step {saved_step}, and finished")

        runs = directory / "run", directory / "reference"
        subprocess.run([*COMMAND, f"run_dir={runs[1]}"], check=True, capture_output=True)
        actual, expected = (torch.load(run / "last.ckpt", weights_only=True)["state_dict"] for run in runs)
        torch.testing.assert_close(actual, expected)
        assert [step for step, _ in read_losses(runs[0])] == list(range(1, TOTAL_STEPS + 1))
        torch.testing.assert_close(*map(read_losses, runs), rtol=1e-4, atol=0)
        difference = max((actual[name] - expected[name]).abs().max().item() for name in expected)
        print(f"every step is logged once; weights are within {difference:.1e} of one uninterrupted process's")


if __name__ == "__main__":
    main()
