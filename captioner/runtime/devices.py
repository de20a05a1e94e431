"""The choice of device, precision and matrix multiplication kernels."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from captioner.errors import UserError

_BATCH_SIZE_HINT = 64  # the typical row count of a recurrent step's input, from which oneDNN chooses a weight layout

log = logging.getLogger(__name__)


class Gpus(NamedTuple):
    """The usable GPUs, as a UUID for each CUDA index, and the `problem` that makes any other unusable."""

    uuids: dict[int, str]
    problem: str = ""


@cache
def find_gpus() -> Gpus:
    """Return the GPUs that torch can run on, and warn once if it cannot run on one that is installed.

    Every choice of a device starts here. `torch.cuda.device_count` alone includes the GPUs of a driver that is too old,
    and `torch.cuda.is_available` those for which torch has no kernels.
    """
    uuids, problems = {}, []
    with warnings.catch_warnings(action="ignore"):
        installed_count = torch.cuda.device_count()
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
            problems.append(str(error).strip().partition("\n")[0].rstrip("."))
            if "CUDA_VISIBLE_DEVICES" in os.environ:
                problems[0] += f" (CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r})"
        else:
            architectures = torch.cuda.get_arch_list()
            for index in range(torch.cuda.device_count()):
                gpu = torch.cuda.get_device_properties(index)
                if _has_kernels(gpu.major, gpu.minor, architectures):
                    uuids[index] = str(gpu.uuid)
                else:
                    problems.append(
                        f"GPU {index} ({gpu.name}) has compute capability {gpu.major}.{gpu.minor}, and this build of "
                        f"torch has kernels only for {' '.join(architectures)}"
                    )
    gpus = Gpus(uuids, "".join(f" {problem}." for problem in problems).strip())
    if len(uuids) < installed_count:
        log.warning("torch can use %d of this machine's %d GPUs. %s", len(uuids), installed_count, gpus.problem)
    return gpus


def _has_kernels(major: int, minor: int, architectures: Sequence[str]) -> bool:
    """Return whether one of `architectures` runs at the compute capability `major`.`minor`.

    A binary (`sm_86`) runs on later minor versions, and PTX (`compute_86`) on all later versions. ROCm has neither.
    """
    matches = [match for name in architectures if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    return not matches or any(
        (int(match[2]), int(match[3])) <= (major, minor) and (match[1] == "compute" or int(match[2]) == major)
        for match in matches
    )


def get_default_device() -> torch.device:
    """Return the current CUDA device if it is usable, or else the first usable one, or else the CPU."""
    if not (uuids := find_gpus().uuids):
        return torch.device("cpu")
    return torch.device("cuda") if torch.cuda.current_device() in uuids else torch.device("cuda", min(uuids))


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, or the default one for None. Raise `UserError` with the cause if it is unusable."""
    if not name:
        return get_default_device()
    if str(name).partition(":")[0] == "cpu":
        with suppress(RuntimeError):
            return torch.device(name)
    gpus = find_gpus()
    available = ["cpu", *(f"cuda:{index}" for index in gpus.uuids)]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator and accelerator.type != "cuda" and torch.accelerator.is_available():
        available += [f"{accelerator}:{index}" for index in range(torch.accelerator.device_count())]
    with suppress(RuntimeError, TypeError):
        device = torch.device(name)
        if f"{device.type}:{device.index or 0}" in available:
            return device
    cause = f" {gpus.problem}".rstrip() if str(name).startswith("cuda") else ""
    raise UserError(f"device must be one of those available ({', '.join(available)}); got {str(name)!r}.{cause}")


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 if `device` supports it natively, and otherwise fp32. Emulated bf16 is several times slower."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def get_matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype that `tensor` would have in a matrix multiplication under the current autocast state."""
    device_type = tensor.device.type
    is_autocast = tensor.dtype == torch.float32 and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocast else tensor.dtype


def make_prepacked_linear(
    weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that applies `weight` [out, in] and `bias` [out], for repeated calls without gradients.

    For bf16 on a CPU, oneDNN would reorder `weight` at every call. Here it is reordered once.
    """
    if weight.device.type != "cpu" or not weight.dtype == get_fast_dtype(weight.device) == torch.bfloat16:
        return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _BATCH_SIZE_HINT)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", [], "")


@contextmanager
def enable_onednn_matmul(device: torch.device) -> Iterator[None]:
    """Dispatch fp32 matrix multiplications to oneDNN if `device` is a CPU on which oneDNN keeps full precision.

    On AMD CPUs, oneDNN is twice as fast as MKL.
    """
    with _allow_bf16_matmul() if device.type == "cpu" and _is_onednn_exact() else nullcontext():
        yield


@contextmanager
def _allow_bf16_matmul() -> Iterator[None]:
    """Allow rounding to bf16, without which torch sends oneDNN no fp32 product. oneDNN rounds only with AMX."""
    matmul_settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision, matmul_settings.fp32_precision = matmul_settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul_settings.fp32_precision = previous_precision


@cache
def _is_onednn_exact() -> bool:
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    values = torch.linspace(1, 2, 128**2, dtype=torch.float32).view(128, 128)
    with _allow_bf16_matmul(), torch.autocast("cpu", enabled=False):
        return torch.equal(values @ torch.eye(128, dtype=torch.float32), values)


@contextmanager
def inference_context(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Disable gradients, and multiply matrices on `device` in `dtype`, whatever the caller's autocast state is."""
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=True)
    with torch.no_grad(), autocast, enable_onednn_matmul(device):
        yield
        torch.clear_autocast_cache()  # these cached casts are detached, and would block a later backward pass


def disable_gradients(reference: torch.Tensor) -> AbstractContextManager[None]:
    """Return an `inference_context` in the current training step's precision. `reference` is any fp32 tensor of it."""
    return inference_context(reference.device, get_matmul_dtype(reference))
