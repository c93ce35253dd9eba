"""Selection and activation of the numeric precision of the network's large matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import torch

from wamcli.kernels.onednn import has_int8_operators

Precision = Literal["float32", "bfloat16", "int8"]
_INT8_ENABLED = ContextVar("int8_enabled", default=False)


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    )


def select_fastest_precision(device: torch.device) -> Precision:
    if has_native_bfloat16(device):
        return "bfloat16"
    return "int8" if device.type == "cpu" and has_onednn() and has_int8_operators() else "float32"


@contextmanager
def use_precision(precision: Precision, device: torch.device) -> Iterator[None]:
    """Run inference in `precision` within the context. Other threads are not affected."""
    device_type = "cuda" if device.type == "cuda" else "cpu"
    reset_token = _INT8_ENABLED.set(precision == "int8")
    try:
        # CUDA graphs cannot use autocast's weight cache.
        with torch.autocast(
            device_type, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=device_type == "cpu"
        ):
            yield
    finally:
        _INT8_ENABLED.reset(reset_token)


def is_int8_enabled(x: torch.Tensor) -> bool:
    return x.device.type == "cpu" and not torch.is_grad_enabled() and _INT8_ENABLED.get()
