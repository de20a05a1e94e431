"""The SLURM task environment, and requeueing."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

log = logging.getLogger(__name__)


def get_task_environment() -> dict[str, str]:
    """Return torchrun's environment variables if `srun` started this command as several tasks, or else nothing."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or _is_interactive() or _is_batch_script():
        return {}
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    port = 15000 + (int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ["SLURM_STEP_ID"])) % 15000
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "GROUP_RANK": os.environ["SLURM_NODEID"],
        "WORLD_SIZE": os.environ["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first_node),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
    }


def _is_interactive() -> bool:
    """Return whether this command was typed at the prompt of `srun --pty`, so that no other task runs it.

    `SLURM_PTY_PORT` does not decide it: a nested `srun` inherits the variable, and `srun --pty captioner` does run in
    every task. But only an interactive shell gives each command its own process group.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        task_pid = int(os.environ["SLURM_TASK_PID"])
        has_terminal = Path(f"/proc/{task_pid}/fd/0").readlink().is_relative_to("/dev/pts")
        return has_terminal and (hasattr(sys, "ps1") or os.getpgid(task_pid) != os.getpgrp())
    except OSError:  # a container hides the task's process
        return os.isatty(0)


def _is_batch_script() -> bool:
    """Return whether a batch script runs this command without `srun`.

    A job that was submitted from within a step, such as a shell of `srun --pty`, inherits that step's variables.
    """
    try:
        daemon = psutil.Process(int(os.environ["SLURM_TASK_PID"])).parent()
        return daemon is not None and ".batch]" in " ".join(daemon.cmdline())  # as in `slurmstepd: [7.batch]`
    except (KeyError, psutil.Error):
        return False


def has_allocated_gpus() -> bool:
    """Return whether SLURM has allocated GPUs on this node to the current job."""
    return os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"


def has_unrequested_gpus() -> bool:
    """Return whether the current job has no GPU on this node although its cluster has some."""
    if "SLURM_JOB_ID" not in os.environ or has_allocated_gpus():
        return False
    try:
        return re.search(r"\bgpu:", _run_command("sinfo", "--noheader", "--format=%G")) is not None
    except (OSError, subprocess.CalledProcessError):
        return False


def requeue_job() -> None:
    """Requeue the current SLURM job, if there is one and it has not been cancelled."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id is None:
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task's SLURM_JOB_ID is also the ID of the whole array
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        # `scontrol requeue` would restart a job that was cancelled while its checkpoint was being saved.
        if _run_command("squeue", "--noheader", "--format=%T", f"--jobs={job_id}") == "RUNNING":
            log.info("Requeueing job %s.", job_id)
            _run_command("scontrol", "requeue", job_id)
    except (OSError, subprocess.CalledProcessError) as error:
        log.error("Cannot requeue job %s: %s. Submit it again to resume.", job_id, getattr(error, "stderr", error))


def _run_command(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
