"""The one place that decides device, precision and thread count."""

import ctypes
import os
from dataclasses import dataclass

import torch

from dreamer.errors import DreamerError, suggest

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype = torch.float32  # Of activations. Parameters and losses are float32.

    def autocast(self) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        # The weight cache would outlive a CUDA graph capture.
        return torch.autocast(
            kind, torch.bfloat16, enabled=self.dtype == torch.bfloat16, cache_enabled=False
        )

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"


def choose_device(name: str, key: str = "device") -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Under torchrun, `cuda` is the rank's own GPU."""
    kind, colon, index = name.strip().lower().partition(":")
    if kind not in ("auto", "cpu", "cuda") or (colon and not index.isdigit()):
        hint = "Did you mean 'cuda'?" if kind == "gpu" else suggest(kind, ("auto", "cpu", "cuda"))
        raise DreamerError(f"{key} cannot be '{name}'. {hint}")
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    number, found = int(index or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if number >= found:
        raise DreamerError(
            f"{key}={name} needs CUDA device {number}, but torch sees {found} GPUs. "
            f"Use {key}=cpu, or check the driver and that torch is a CUDA build."
        )
    return torch.device("cuda", number)


def choose_placement(device_name: str, precision: str) -> Placement:
    device = choose_device(device_name)
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16(device) else "float32"
    return Placement(device, getattr(torch, precision))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 natively; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def available_cores() -> int:
    """Cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores or 1
    return max(1, min(cores or 1, quota // period))


def learner_threads(workers: int) -> int:
    """Leave each local worker a core: a thread that shares one stalls all the others."""
    share = available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(share - workers, 8))


def configure_process(threads: int) -> None:
    """Set this process up for many small, short-lived tensors."""
    torch.set_num_threads(threads)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        # By default glibc hands freed tensors back to the kernel, and each update faults them in.
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
