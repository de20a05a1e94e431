"""Keeps a job from losing work when the `torchrun` agent that started it is killed."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


def is_worker() -> bool:
    """Return whether `torchrun` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def watch_agent() -> Iterator[None]:
    """Under `torchrun`, treat the agent's exit inside the block as SIGUSR1, so that the job saves, requeues and stops.

    By default SIGUSR1 kills the agent, which neither forwards it nor stops its workers.
    """
    if not is_worker():
        yield
        return
    forwarded = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
    if "SLURM_JOB_ID" in os.environ and "SIGUSR1" not in forwarded and os.environ.get("RANK") == "0":
        log.warning(
            "SIGUSR1 would kill torchrun, and SLURM would then kill this job before it has saved. "
            "To requeue at the time limit, give torchrun --signals-to-handle=%s,SIGUSR1.",
            forwarded,
        )
    agent_pid, job_ended = os.getppid(), threading.Event()

    def signal_when_orphaned() -> None:
        while not job_ended.wait(_POLL_SECONDS):
            if os.getppid() != agent_pid:
                os.kill(os.getpid(), signal.SIGUSR1)
                return

    watcher = threading.Thread(target=signal_when_orphaned, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        job_ended.set()
        watcher.join()
