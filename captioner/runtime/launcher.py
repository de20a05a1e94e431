"""Runs a job on every rank, whether `torchrun`, `srun` or this module starts the processes.

Lightning's own launcher replays the command line, which would make each worker rerun a whole sweep, and it starts
workers only when training begins, after the feature extraction that they should share.
"""

import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from captioner.errors import UserError
from captioner.runtime import signals, slurm, torchrun
from captioner.runtime.console import configure_logging
from captioner.runtime.devices import enable_onednn_matmul
from captioner.runtime.distributed import DistributedContext
from captioner.runtime.garbage_collection import reduce_full_collections
from captioner.runtime.placement import assign_devices, describe_task
from captioner.runtime.rendezvous import StoreAddress, find_launch, join_tasks, wait_for_ranks

if TYPE_CHECKING:
    from captioner.config.trainer_schema import TrainerConfig

_COLLECTIVE_TIMEOUT = timedelta(hours=1)
_ERROR_DELAY_SECONDS = 5  # workers wait this long, so that only the parent reports an error that all ranks raise
# gloo raises a plain RuntimeError when a peer's socket closes.
_LOST_PEER_PATTERN = re.compile(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)")

log = logging.getLogger(__name__)


def launch_job[R](job: Callable[[DistributedContext], R], trainer: "TrainerConfig") -> R:
    """Call the picklable `job` on every rank that `trainer` requests, and return this process's result.

    A *task* is a process that the user, `srun` or `torchrun` has started. The tasks exchange their GPUs, each derives
    the same assignment of devices, and a task with several devices starts a worker process for each but the first.
    """
    launch = find_launch(trainer.num_nodes)
    with torchrun.watch_agent(), join_tasks(launch, describe_task(launch, trainer)) as (tasks, store_address):
        _set_log_level(launch.task_index == 0)
        devices = assign_devices(tasks, launch.launcher)
        first_rank, world_size = sum(map(len, devices[: launch.task_index])), sum(map(len, devices))
        contexts = [
            DistributedContext(device, rank, world_size)
            for rank, device in enumerate(devices[launch.task_index], first_rank)
        ]
        if world_size == 1 or (store_address is None and world_size == len(tasks)):
            return _run_job(job, contexts[0])
        if store_address is None:
            raise UserError(
                f"The calling program has initialized a process group, so trainer.devices cannot add ranks to its "
                f"{len(tasks)}; got {trainer.devices}. Set trainer.devices=1."
            )
        with _start_ranks(job, contexts, store_address):
            return _run_job(job, contexts[0])


def get_backend(device: torch.device) -> str:
    """Return the `torch.distributed` backend for tensors on `device` and on the CPU."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _set_log_level(is_global_zero: bool) -> None:
    logging.getLogger("captioner").setLevel(logging.INFO if is_global_zero else logging.ERROR)


def _run_job[R](job: Callable[[DistributedContext], R], distributed: DistributedContext) -> R:
    if distributed.world_size > 1:
        log.info("Running %d processes on %s.", distributed.world_size, distributed.device.type)
    try:
        if distributed.device.type == "cuda":
            _check_gpu(distributed)
        with enable_onednn_matmul(distributed.device):
            return job(distributed)
    except signals.Interrupted as interruption:
        if distributed.is_global_zero and interruption.signal in signals.REQUEUE_SIGNALS:
            slurm.requeue_job()
        # A barrier: a launcher terminates all tasks when one exits, so none may exit before the job is requeued.
        distributed.all_reduce_max(0)
        raise
    except RuntimeError as error:
        if not _LOST_PEER_PATTERN.search(str(error)):
            raise
        raise UserError(
            f"Rank {distributed.rank} has lost its connection to another rank, whose log may give the cause. "
            "The same command resumes from the last checkpoint."
        ) from error


def _check_gpu(distributed: DistributedContext) -> None:
    """Select this rank's GPU, and run a kernel and a collective on it.

    NCCL connects at its first collective, which would otherwise fail only after the features have been extracted.
    """
    with distributed.synchronize_errors():
        try:
            torch.cuda.set_device(distributed.device)
            probe = torch.ones(1, device=distributed.device)
            probe.item()
        except RuntimeError as error:
            raise UserError(f"Rank {distributed.rank} cannot use {distributed.device}: {error}") from error
    if distributed.world_size > 1:
        try:
            dist.all_reduce(probe)
            probe.item()
        except RuntimeError as error:
            hint = "Set NCCL_DEBUG=INFO for details."
            if "SLURM_JOB_ID" in os.environ:
                hint += (
                    " If each task is bound to a GPU, as by --gpus-per-task, give srun --gres-flags=allow-task-sharing "
                    "(SLURM 23.11.4 or later), or request the GPUs with --gpus-per-node."
                )
            raise UserError(f"NCCL cannot connect rank {distributed.rank} to the others: {error}\n{hint}") from error


def _init_process_group(distributed: DistributedContext, store_address: StoreAddress, is_worker: bool = False) -> None:
    store = store_address.connect(_COLLECTIVE_TIMEOUT)
    wait_for_ranks(store, distributed, is_worker)
    dist.init_process_group(
        get_backend(distributed.device),
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=distributed.world_size,
        rank=distributed.rank,
        store=store,
    )


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _start_ranks(
    job: Callable[[DistributedContext], object], contexts: Sequence[DistributedContext], store_address: StoreAddress
) -> Iterator[None]:
    """Join the process group as the first of `contexts`, and start a worker for each of the others.

    No worker outlives the block or this process.
    """
    total_threads = torch.get_num_threads()
    thread_count = total_threads if "OMP_NUM_THREADS" in os.environ else max(1, total_threads // len(contexts))
    job_ended = threading.Event()
    with ExitStack() as stack:
        for distributed in contexts[1:]:
            # A worker inherits the signal mask, so a signal cannot kill it before it has installed its handlers.
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.HANDLED_SIGNALS)
            command = [sys.executable, "-P", "-m", __name__]
            worker = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            assert worker.stdin is not None
            worker.stdin.write(pickle.dumps((job, distributed, store_address, thread_count)))
            worker.stdin.flush()
            threading.Thread(target=_watch_worker, args=(worker, distributed.rank, job_ended), daemon=True).start()
        stack.callback(job_ended.set)
        stack.callback(torch.set_num_threads, total_threads)
        stack.callback(_destroy_process_group)
        torch.set_num_threads(thread_count)
        _init_process_group(contexts[0], store_address)
        yield


def _watch_worker(worker: subprocess.Popen[bytes], rank: int, job_ended: threading.Event) -> None:
    """Exit if `worker` fails, because the other ranks would block in their next collective."""
    if (exit_code := worker.wait()) and not job_ended.wait(_ERROR_DELAY_SECONDS):
        log.error("Rank %d exited with code %d. The same command resumes from the last checkpoint.", rank, exit_code)
        os._exit(1)


def _run_worker() -> None:
    """Run the job that the parent process pickles to standard input."""
    reduce_full_collections()
    configure_logging()
    _set_log_level(is_global_zero=False)
    with signals.defer_signals():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.HANDLED_SIGNALS)
        job, distributed, store_address, thread_count = pickle.load(sys.stdin.buffer)
        parent_watcher = threading.Thread(target=_watch_parent)
        parent_watcher.start()
        torch.set_num_threads(thread_count)
        try:
            _init_process_group(distributed, store_address, is_worker=True)
            with suppress(signals.Interrupted):
                _run_job(job, distributed)
            _destroy_process_group()
        except Exception as error:
            time.sleep(_ERROR_DELAY_SECONDS)
            log.error("Rank %d: %s", distributed.rank, error, exc_info=not isinstance(error, UserError))
            os._exit(1)
        parent_watcher.join()


def _watch_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe or exits
    os._exit(0)


if __name__ == "__main__":
    _run_worker()
