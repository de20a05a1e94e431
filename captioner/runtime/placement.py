"""Assigns a device to every rank of a job, from what each task reports about its node."""

import logging
import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

import torch

from captioner.errors import UserError
from captioner.runtime import slurm
from captioner.runtime.devices import Gpus, find_gpus
from captioner.runtime.rendezvous import Launch, Launcher

if TYPE_CHECKING:
    from captioner.config.trainer_schema import TrainerConfig

log = logging.getLogger(__name__)


class Task(TypedDict):
    """What one task reports to the others. `gpus` has the CUDA index and the UUID of each usable GPU.

    `accelerator`, `devices` and `num_nodes` are its `trainer` options, which may differ between nodes.
    """

    node: str
    hostname: str
    accelerator: str
    devices: int | Literal["auto"] | list[int]
    num_nodes: int
    gpus: list[tuple[int, str]]
    gpu_problem: str
    has_allocated_gpus: bool
    has_unrequested_gpus: bool


def describe_task(launch: Launch, trainer: "TrainerConfig") -> Task:
    """Return this process's `Task`. With `trainer.accelerator=cpu`, CUDA is not initialized."""
    is_cpu = trainer.accelerator == "cpu"
    gpus = Gpus({}) if is_cpu else find_gpus()
    is_parallel = launch.task_count > 1 or trainer.devices in ("auto", -1)
    should_query_cluster = is_parallel and launch.task_index == 0 and not (is_cpu or gpus.uuids)
    return Task(
        node=launch.node,
        hostname=socket.gethostname(),
        accelerator=trainer.accelerator,
        devices=trainer.devices,
        num_nodes=trainer.num_nodes,
        gpus=list(gpus.uuids.items()),
        gpu_problem=gpus.problem,
        has_allocated_gpus=slurm.has_allocated_gpus(),
        has_unrequested_gpus=should_query_cluster and slurm.has_unrequested_gpus(),
    )


def assign_devices(tasks: Sequence[Task], launcher: Launcher) -> list[list[torch.device]]:
    """Return the devices of each of `tasks`, one for each rank that the task runs. Ranks are numbered in this order.

    The result depends only on the arguments, so every task computes the same one, or raises the same `UserError`.
    """
    uses_gpus = _should_use_gpus(tasks)
    task_counts, local_indices = Counter(task["node"] for task in tasks), Counter[str]()
    devices = []
    for task in tasks:
        if task["num_nodes"] not in (1, len(task_counts)) and task["devices"] not in ("auto", -1, 1):
            raise UserError(f"The job has {len(task_counts)} nodes; got trainer.num_nodes={task['num_nodes']}.")
        task_count, local_index = task_counts[task["node"]], local_indices[task["node"]]
        local_indices[task["node"]] += 1
        rank_count = _count_ranks(task, task_count, launcher)
        if uses_gpus:
            indices = _list_gpu_indices(task, rank_count)
            # A task that is bound to its own GPU sees it at index 0, whatever its local index.
            indices = [indices[(local_index + offset) % len(indices)] for offset in range(rank_count)]
            devices.append([torch.device("cuda", index) for index in indices])
        else:
            devices.append([torch.device("cpu")] * rank_count)
    if uses_gpus:
        _check_gpu_use(tasks, devices)
    return devices


def _should_use_gpus(tasks: Sequence[Task]) -> bool:
    """Return whether the job runs on GPUs. `auto` selects CPUs only if no task has a GPU or was meant to have one."""
    if not any(
        task["gpus"] or task["has_allocated_gpus"] if task["accelerator"] == "auto" else task["accelerator"] != "cpu"
        for task in tasks
    ):
        if any(task["has_unrequested_gpus"] for task in tasks):
            raise UserError(
                "This job has no usable GPU, although the cluster has GPUs. Request them with "
                "--gpus-per-node=N, or hydra.launcher.gpus_per_node=N in a sweep, or set trainer.accelerator=cpu."
            )
        return False
    for task in tasks:
        if not task["gpus"]:
            raise UserError(
                f"{task['hostname']} has no usable GPUs, which this job needs; got trainer.accelerator="
                f"{task['accelerator']}. {task['gpu_problem']} To run without them, set trainer.accelerator=cpu."
            )
    return True


def _count_ranks(task: Task, task_count: int, launcher: Launcher) -> int:
    """Return the number of ranks that `task` runs. `task_count` is the number of tasks on its node."""
    requested = task["devices"]
    if requested in ("auto", -1):  # torchrun's --nproc-per-node is an explicit number of ranks
        return max(1, len(task["gpus"])) if task_count == 1 and launcher != "torchrun" else 1
    count = len(requested) if isinstance(requested, list) else int(requested)
    if task_count == 1:
        return count
    if count != task_count and requested != 1:
        raise UserError(
            f"{launcher} started {task_count} processes on {task['hostname']}; got trainer.devices={requested}. "
            "Start one process for each device, or one for each node, or set trainer.devices=auto."
        )
    return 1


def _list_gpu_indices(task: Task, rank_count: int) -> list[int]:
    """Return the CUDA indices from which `task` takes the devices of its `rank_count` ranks."""
    usable = [index for index, _ in task["gpus"]]
    indices = task["devices"] if isinstance(task["devices"], list) else usable
    if rank_count > len(indices) or not set(indices) <= set(usable):
        raise UserError(
            f"{task['hostname']} has {len(usable)} usable GPUs, {usable}; got trainer.devices={task['devices']}. "
            f"{task['gpu_problem']} Lower trainer.devices, or set trainer.accelerator=cpu.".lstrip()
        )
    return indices


def _check_gpu_use(tasks: Sequence[Task], devices: Sequence[Sequence[torch.device]]) -> None:
    """Raise `UserError` if two ranks share a GPU, and warn if a GPU that SLURM has allocated has no rank."""
    ranks = [
        (task["hostname"], dict(task["gpus"])[device.index])
        for task, task_devices in zip(tasks, devices, strict=True)
        for device in task_devices
    ]
    first_ranks: dict[tuple[str, str], int] = {}
    for rank, gpu in enumerate(ranks):
        if first_ranks.setdefault(gpu, rank) != rank and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            raise UserError(
                f"Ranks {first_ranks[gpu]} and {rank} would share the GPU {gpu[1]} of {gpu[0]}, which NCCL refuses. "
                "Request a GPU for each process, or start fewer processes."
            )
    allocated = {(task["hostname"], uuid) for task in tasks if task["has_allocated_gpus"] for _, uuid in task["gpus"]}
    if idle_count := len(allocated - set(ranks)):
        log.warning(
            "%d of the job's %d GPUs are idle. To use all, set trainer=ddp, and start one task for each GPU or node.",
            idle_count,
            len(allocated),
        )
