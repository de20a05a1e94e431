"""Finds the other tasks of a job, and exchanges a description with them before the process group exists.

torch's own rendezvous blocks in C++, where no signal handler runs, and does not say which task is absent.
"""

import json
import logging
import os
import signal
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from captioner.errors import UserError
from captioner.runtime import signals, slurm, torchrun
from captioner.runtime.distributed import DistributedContext
from captioner.runtime.network import find_source_address, select_gloo_interface

type Launcher = Literal["srun", "torchrun", "manual"]

_START_TIMEOUT_SECONDS = 600  # a launcher starts all tasks at once, but imports from a network file system are slow
_LONG_TIMEOUT_SECONDS = 3600  # for nodes that are started by hand, and between the jobs of one program
_CANCEL_TIMEOUT_SECONDS = 3  # peers that arrive within this time of a cancellation stop together with this task
_REPORT_SECONDS = 30
_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)

_stores: dict[tuple[str, int], dist.Store] = {}  # task 0's server outlives a job, for the next job of a sweep


class Launch(NamedTuple):
    """This process's position among the tasks of its job, and the address at which they meet."""

    launcher: Launcher = "manual"
    task_index: int = 0
    task_count: int = 1
    node: str = "0"
    host: str = ""
    port: int = 0


class StoreAddress(NamedTuple):
    """The key-value store of one job's process group: the file `name`, or the prefix `name` at `host` and `port`."""

    name: str
    host: str = ""
    port: int = 0

    def connect(self, timeout: timedelta) -> dist.Store:
        """Return a client of the store, whose operations wait for up to `timeout`."""
        if self.host:
            return dist.PrefixStore(self.name, dist.TCPStore(self.host, self.port, timeout=timeout))
        store = dist.FileStore(self.name)
        store.set_timeout(timeout)
        return store


def find_launch(node_count: int) -> Launch:
    """Return the `Launch` that the environment describes. `node_count` is the value of `trainer.num_nodes`."""
    slurm_variables = {} if torchrun.is_worker() else slurm.get_task_environment()
    variables: Mapping[str, str] = slurm_variables or os.environ
    launcher: Launcher
    try:
        if slurm_variables or ({"RANK", "LOCAL_RANK"} <= variables.keys() and int(variables.get("WORLD_SIZE", 1)) > 1):
            launcher = "srun" if slurm_variables else "torchrun"
            index, count = int(variables["RANK"]), int(variables["WORLD_SIZE"])
            node = variables.get("GROUP_RANK", socket.gethostname())
        elif node_count > 1:
            launcher, index, count, node = "manual", int(variables["NODE_RANK"]), node_count, variables["NODE_RANK"]
        else:
            return Launch()
        host, port = ("", 0) if dist.is_initialized() else (variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
    except (KeyError, ValueError) as error:
        raise UserError(
            f"With trainer.num_nodes={node_count}, set NODE_RANK, MASTER_ADDR and MASTER_PORT on each node, "
            f"or start the job with torchrun or srun. Missing or invalid: {error}."
        ) from error
    if not (0 <= index < count and 0 <= port < 2**16):
        raise UserError(
            f"NODE_RANK or RANK must be from 0 to {count - 1}, and MASTER_PORT below 65536; got {index} and {port}."
        )
    return Launch(launcher, index, count, node, host, port)


@contextmanager
def join_tasks(launch: Launch, description: Any) -> Iterator[tuple[list[Any], StoreAddress | None]]:
    """Yield every task's JSON-serializable `description` in order, and the store for their process group.

    The store is None if the calling program has already initialized a process group.
    """
    if dist.is_initialized():
        distributed = DistributedContext(torch.device("cpu"), launch.task_index, launch.task_count)
        yield distributed.all_gather_object(description), None
    elif launch.task_count == 1:
        with tempfile.TemporaryDirectory() as directory:
            yield [description], StoreAddress(str(Path(directory, "rendezvous")))
    else:
        try:
            messages = _exchange_messages(launch, description)
        except dist.DistError as error:
            reason = str(error).partition("\n")[0]
            raise UserError(
                f"The tasks cannot meet at {launch.host}:{launch.port}: {reason}. "
                "Check MASTER_ADDR, MASTER_PORT and the log of task 0."
            ) from error
        if len({message["node"] for message in messages}) > 1:
            # On task 0's node the route to task 0 may be loopback, so the routes to the other tasks follow it.
            ordered = [messages[launch.task_index], *messages]
            select_gloo_interface([message["address"] for message in ordered if message["address"]])
        yield (
            [message["description"] for message in messages],
            StoreAddress(messages[0]["id"], launch.host, launch.port),
        )


def _exchange_messages(launch: Launch, description: Any) -> list[dict[str, Any]]:
    """Return every task's message. Task 0 collects them, and replies to each under the message's unique ID.

    Every key is deleted once it has been read, because a sweep's jobs and torchrun's restarts reuse one server.
    """
    is_starting = launch.launcher != "manual" and (launch.host, launch.port) not in _stores
    timeout = _START_TIMEOUT_SECONDS if is_starting else _LONG_TIMEOUT_SECONDS
    store = dist.PrefixStore("captioner", _open_store(launch, timeout))
    address = find_source_address(launch.host)
    message = {"id": uuid.uuid4().hex, "node": launch.node, "address": address, "description": description}
    if launch.task_index > 0:
        store.set(str(launch.task_index), json.dumps(message))
        try:
            _wait_for_peers(lambda: "" if store.check([message["id"]]) else "the other tasks", timeout)
        except (UserError, signals.Interrupted):
            store.delete_key(str(launch.task_index))
            raise
        messages = json.loads(store.get(message["id"]))
        store.delete_key(message["id"])
        return messages

    def describe_tasks(indices: list[str]) -> str:
        return f"task {', '.join(indices[:8])}{', ...' * (len(indices) > 8)} of {launch.task_count}" if indices else ""

    keys = [str(index) for index in range(1, launch.task_count)]
    _wait_for_peers(lambda: describe_tasks([key for key in keys if not store.check([key])]), timeout)
    messages = [message, *(json.loads(store.get(key)) for key in keys)]
    reply_keys = {key: messages[int(key)]["id"] for key in keys}
    for key, reply_key in reply_keys.items():
        store.delete_key(key)
        store.set(reply_key, json.dumps(messages))
    # The server must not exit, as it does after an invalid configuration, before every task has read its reply.
    _wait_for_peers(lambda: describe_tasks([key for key in keys if store.check([reply_keys[key]])]), timeout)
    return messages


def _open_store(launch: Launch, timeout: float) -> dist.Store:
    """Return the store at the address of `launch`, which torchrun's agent or else task 0 serves."""
    address = launch.host, launch.port

    def describe_server() -> str:
        with suppress(OSError), socket.create_connection(address, timeout=2):
            return ""
        return f"task 0 at {launch.host}:{launch.port}"

    if address not in _stores:
        has_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_server = launch.task_index == 0 and not has_agent_store
        if not (is_server or has_agent_store):
            _wait_for_peers(describe_server, timeout)
        _stores[address] = dist.TCPStore(
            *address, is_master=is_server, timeout=timedelta(minutes=1), wait_for_workers=False, multi_tenant=True
        )
    return _stores[address]


def wait_for_ranks(store: dist.Store, distributed: DistributedContext, is_worker: bool) -> None:
    """Report this rank to `store`, and wait for all others, so that `init_process_group` does not block on a dead one.

    If `is_worker`, this does not wait, because a worker exits with the task that has started it.
    """

    def describe_ranks() -> str:
        absent_count = distributed.world_size - store.add("ready", 0)
        return f"{absent_count} of {distributed.world_size} ranks" if absent_count else ""

    try:
        store.add("ready", 1)
        try:
            if not is_worker:
                _wait_for_peers(describe_ranks, _START_TIMEOUT_SECONDS)
        except signals.Interrupted:
            store.add("ready", -1)
            raise
    except dist.DistError as error:
        raise UserError(f"Task 0 exited before rank {distributed.rank} had joined it. See its log.") from error


def _wait_for_peers(describe_absent: Callable[[], str], timeout: float) -> None:
    """Poll until `describe_absent` returns an empty string, for up to `timeout` seconds or until a cancellation."""
    start, cancelled_at, is_reported = time.monotonic(), None, False
    while absent := describe_absent():
        elapsed = time.monotonic() - start
        if (number := signals.get_pending_signal()) in (signal.SIGINT, signal.SIGTERM):
            cancelled_at = elapsed if cancelled_at is None else cancelled_at
            if elapsed - cancelled_at >= _CANCEL_TIMEOUT_SECONDS:
                raise signals.Interrupted(number)
        if elapsed > timeout:
            raise UserError(
                f"Waited {timeout} s for {absent}. Every task must run this command, "
                "and be able to reach MASTER_ADDR and MASTER_PORT."
            )
        if elapsed > _REPORT_SECONDS and not is_reported:
            log.warning("Waiting for %s.", absent)
            is_reported = True
        time.sleep(_POLL_SECONDS)
