"""The choice of devices, with mocked GPUs."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from captioner.errors import UserError
from captioner.runtime import devices, launcher, placement
from captioner.runtime.distributed import DistributedContext
from captioner.runtime.placement import Task, assign_devices, describe_task
from captioner.runtime.rendezvous import Launch
from tests.runtime.cluster import mock_commands

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"


def make_trainer(devices="auto", accelerator="auto", num_nodes=1):
    return SimpleNamespace(devices=devices, accelerator=accelerator, num_nodes=num_nodes)


def make_task(node, gpus, has_allocated_gpus=False):
    """Return a task on `node` that sees the physical GPUs whose numbers are `gpus`."""
    return Task(
        node=str(node),
        hostname=f"node{node}",
        gpus=[(index, f"GPU-{node}-{gpu}") for index, gpu in enumerate(gpus)],
        gpu_problem="",
        has_allocated_gpus=has_allocated_gpus,
        has_unrequested_gpus=False,
    )


def assign_indices(tasks, trainer, launcher="srun"):
    tasks = [task | vars(trainer) for task in tasks]
    return [[device.index for device in task_devices] for task_devices in assign_devices(tasks, launcher)]


@pytest.fixture
def log_messages(monkeypatch):
    messages = []
    for module in (devices, placement):
        monkeypatch.setattr(module.log, "warning", lambda message, *values: messages.append(message % values))
    return messages


@pytest.fixture
def mock_gpus(monkeypatch):
    """A function that installs GPUs with the given compute capabilities, and optionally a driver error."""

    def install_gpus(*capabilities, driver_error=None):
        def initialize_cuda():
            if driver_error or not capabilities:
                raise RuntimeError(driver_error or "No CUDA GPUs are available")

        properties = [
            SimpleNamespace(name="Card", major=major, minor=minor, uuid=f"GPU-{index}")
            for index, (major, minor) in enumerate(capabilities)
        ]
        monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
        devices.find_gpus.cache_clear()

    yield install_gpus
    devices.find_gpus.cache_clear()


def assign_local_devices(trainer):
    return assign_devices([describe_task(Launch(), trainer)], "manual")[0]


@pytest.mark.parametrize(
    ("capability", "driver_error", "cause"), [((9, 0), OLD_DRIVER, "too old"), ((6, 1), None, "capability 6.1")]
)
def test_training_and_inference_name_the_same_cause_of_an_unusable_gpu(
    mock_gpus, log_messages, monkeypatch, capability, driver_error, cause
):
    mock_gpus(capability, driver_error=driver_error)
    assert assign_local_devices(make_trainer()) == [devices.resolve_device(None)] == [torch.device("cpu")]
    assert [cause in message for message in log_messages] == [True]
    with pytest.raises(UserError, match=cause):
        assign_local_devices(make_trainer(accelerator="gpu"))
    with pytest.raises(UserError, match=cause):
        devices.resolve_device("cuda")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")  # a job that holds a GPU does not fall back to the CPU
    with pytest.raises(UserError, match=cause):
        assign_local_devices(make_trainer())


def test_only_gpus_with_kernels_are_used(mock_gpus):
    mock_gpus((7, 0), (7, 5), (8, 9), (9, 0), (10, 0), (13, 0))
    assert [device.index for device in assign_local_devices(make_trainer())] == [1, 2, 3, 5]
    assert assign_local_devices(make_trainer(1)) == [devices.get_default_device()] == [torch.device("cuda", 1)]
    with pytest.raises(UserError, match=r"GPU 4 \(Card\)"):
        assign_local_devices(make_trainer([1, 4]))


def test_a_machine_without_gpus_uses_the_cpu_without_a_warning(mock_gpus, log_messages):
    mock_gpus()
    assert assign_local_devices(make_trainer(2)) == [torch.device("cpu")] * 2
    assert not log_messages


@pytest.mark.parametrize(
    ("tasks", "requested", "launcher_name", "expected"),
    [
        ([make_task(node, range(4)) for node in (0, 1)], 4, "srun", [[0, 1, 2, 3]] * 2),
        ([make_task(node, range(4)) for node in (0, 1)], 4, "torchrun", [[0, 1, 2, 3]] * 2),
        ([make_task(0, range(3)), make_task(1, range(2))], "auto", "srun", [[0, 1, 2], [0, 1]]),
        ([make_task(node, range(4)) for node in (0, 1)], "auto", "torchrun", [[0], [0]]),
        ([make_task(node, range(2)) for node in (0, 1, 0, 1)], 1, "srun", [[0], [0], [1], [1]]),
        ([make_task(0, [gpu]) for gpu in range(3)], 3, "srun", [[0], [0], [0]]),
        ([make_task(0, range(4))] * 2, [3, 1], "torchrun", [[3], [1]]),
    ],
)
def test_devices_of_each_task(tasks, requested, launcher_name, expected):
    assert assign_indices(tasks, make_trainer(requested), launcher_name) == expected


@pytest.mark.parametrize(
    ("tasks", "trainer", "message"),
    [
        ([make_task(0, range(2))] * 3, make_trainer(), "Ranks 0 and 2 would share the GPU GPU-0-0 of node0"),
        ([make_task(0, [0])] * 2, make_trainer(2), "Ranks 0 and 1 would share"),
        ([make_task(0, range(2))], make_trainer([1, 1]), "would share"),
        ([make_task(0, range(4))] * 2, make_trainer(4), "started 2 processes on node0; got trainer.devices=4"),
        ([make_task(0, range(4)), make_task(1, range(2))], make_trainer(4), "node1 has 2 usable GPUs"),
        ([make_task(0, [0]), make_task(1, [])], make_trainer(), "node1 has no usable GPUs"),
        ([make_task(0, range(2))] * 2, make_trainer(2, num_nodes=2), "has 1 nodes"),
    ],
)
def test_invalid_placement_is_refused(tasks, trainer, message):
    with pytest.raises(UserError, match=message):
        assign_indices(tasks, trainer)


def test_each_node_has_its_own_trainer_options():
    tasks = [make_task(node, range(4)) | vars(make_trainer(devices)) for node, devices in enumerate([1, [2, 3]])]
    assert [[device.index for device in row] for row in assign_devices(tasks, "manual")] == [[0], [2, 3]]
    with pytest.raises(UserError, match=r"node1 .*accelerator=cpu"):
        assign_devices([tasks[0], make_task(1, []) | vars(make_trainer(1, "cpu"))], "manual")


def test_no_accepted_placement_shares_a_gpu_or_leaves_one_idle_silently(log_messages):
    accepted_count = 0
    for task_count, gpu_count, is_bound, requested in itertools.product(
        range(1, 5), range(1, 5), (False, True), ("auto", 1, 2, 4, [0, 1])
    ):
        tasks = [
            make_task(node, [index % gpu_count] if is_bound else range(gpu_count), has_allocated_gpus=True)
            for node in (0, 1)
            for index in range(task_count)
        ]
        log_messages.clear()
        try:
            indices = assign_indices(tasks, make_trainer(requested))
        except UserError:
            continue
        used = [dict(task["gpus"])[index] for task, row in zip(tasks, indices, strict=True) for index in row]
        assert len(used) == len(set(used))
        assert bool(log_messages) == (set(used) != {uuid for task in tasks for _, uuid in task["gpus"]})
        accepted_count += 1
    assert accepted_count > 50


@pytest.mark.parametrize(
    ("resources", "accelerator", "is_refused"),
    [("gpu:h100:4(S:0-1)", "auto", True), ("gpu:h100:4", "cpu", False), ("(null)", "auto", False)],
)
def test_parallel_job_that_requests_no_gpu_is_refused_on_a_gpu_cluster(
    mock_gpus, tmp_path, monkeypatch, resources, accelerator, is_refused
):
    mock_gpus()
    mock_commands(tmp_path, monkeypatch, sinfo=f"echo '(null)'; echo '{resources}'")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    trainer = make_trainer(accelerator=accelerator)
    tasks = [describe_task(Launch("srun", index, 2), trainer) for index in (0, 1)]
    if is_refused:
        with pytest.raises(UserError, match=r"hydra\.launcher\.gpus_per_node"):
            assign_devices(tasks, "srun")
    else:
        assert assign_devices(tasks, "srun") == [[torch.device("cpu")]] * 2


def test_nccl_failure_is_reported_before_the_job_starts(monkeypatch):
    def fail_all_reduce(tensor):
        raise torch.distributed.DistBackendError("ncclUnhandledCudaError: Call to CUDA function failed.")

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(torch.distributed, "all_reduce", fail_all_reduce)
    monkeypatch.setattr(DistributedContext, "all_gather_object", lambda self, value: [value])
    with pytest.raises(UserError, match=r"(?s)ncclUnhandledCudaError.*allow-task-sharing"):
        launcher._run_job(pytest.fail, DistributedContext(torch.device("cuda", 0), 0, 2))
