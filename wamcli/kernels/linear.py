"""Dispatch of a linear layer to int8, oneDNN or plain torch."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from wamcli.kernels import int8, onednn
from wamcli.kernels.int8 import QuantizedTensor
from wamcli.kernels.precision import is_int8_enabled


def uses_int8(x: Tensor, weight: Tensor) -> bool:
    """Return whether the layer with input `x` and `weight` runs in int8 in the current precision context."""
    return is_int8_enabled(x) and int8.should_quantize(x, weight)


def apply_linear(x: Tensor | QuantizedTensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in the current precision. `weight` is (out channel, in channel)."""
    if isinstance(x, Tensor) and not uses_int8(x, weight):
        return apply_float_linear(x, weight, bias, "none")
    return int8.QuantizedLinear(QuantizedTensor.quantize(x) if isinstance(x, Tensor) else x, weight, bias)[:]


def apply_float_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Literal["none", "gelu"]) -> Tensor:
    """Return `activation(x @ weight.T + bias)` without quantization."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    if x.device.type == "cpu" and not torch.is_grad_enabled() and _should_use_onednn(dtype):
        bias = None if bias is None else bias.to(dtype)
        return onednn.apply_linear(x.to(dtype), weight.to(dtype), bias, activation)
    y = functional.linear(x, weight, bias)
    return functional.gelu(y) if activation == "gelu" else y


def _should_use_onednn(dtype: torch.dtype) -> bool:
    """Without AVX-512, MKL is as fast as oneDNN and has no setup cost per input shape."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return dtype in (torch.float32, torch.bfloat16) and onednn.has_linear_operator(dtype)
