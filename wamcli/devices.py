"""Selection of the torch device, and queries of its capabilities."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from wamcli.errors import InputError


def select_device(name: str) -> torch.device:
    """Return the device `name`, or raise InputError if it is unavailable. "auto" prefers CUDA to the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type not in ("cpu", "cuda", "mps"):
            raise ValueError(device.type)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(f"device {name!r} is not available; use auto, cpu, cuda or cuda:N") from error
    return device


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current in this thread. Triton and CUDA graphs launch on the current GPU, not the tensors' GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def can_run_triton(device: torch.device) -> bool:
    """Triton requires Ampere or later, and builds its driver with a C compiler, which many containers lack."""
    if device.type != "cuda":
        return False
    try:
        from triton.runtime import driver

        with use_device(device):
            target = driver.active.get_current_target()
    except Exception:  # The exception type depends on which dependency is missing.
        return False
    return bool(target.backend == "cuda" and target.arch >= 80)


def uses_cuda_fast_path(device: torch.device) -> bool:
    """Whether to use half precision, batching and CUDA graphs. Opt-in: their accuracy on real images is unmeasured."""
    return device.type == "cuda" and os.environ.get("WAM_CUDA_FAST") == "1"
