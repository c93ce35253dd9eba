"""torch's private oneDNN operators, which any release may change: the linear one, probes and FLOP counts."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from wamcli.errors import is_out_of_memory
from wamcli.kernels import int8

_MAX_RELATIVE_ERROR = 0.05  # Quantization and bfloat16 stay under 0.02.


def _make_operands(*weight_shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a channels-last input, a weight and a bias, without advancing the global random generator."""
    generator, shapes = torch.Generator().manual_seed(0), ((1, 4, 4, weight_shape[1]), weight_shape, weight_shape[:1])
    x, weight, bias = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    return x, weight, bias


def _probe_operator(compute_actual: Callable[[], Tensor], compute_expected: Callable[[], Tensor]) -> bool:
    """Return whether `compute_actual` runs and agrees with `compute_expected` within `_MAX_RELATIVE_ERROR`."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = compute_expected()
        try:
            return bool((compute_actual() - expected).norm() < _MAX_RELATIVE_ERROR * expected.norm())
        except (AttributeError, RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            return False


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Call torch.compile's CPU operator, which fuses `activation` and, unlike MKL, uses AVX-512 on AMD."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "none")


@cache
def has_linear_operator(dtype: torch.dtype) -> bool:
    x, weight, bias = _make_operands(16, 16)
    return _probe_operator(
        lambda: apply_linear(x.to(dtype), weight.to(dtype), bias.to(dtype), "gelu"),
        lambda: functional.gelu(functional.linear(x, weight, bias)),
    )


@cache
def has_int8_operators() -> bool:
    x, weight, bias = _make_operands(16, 16, 3, 3)
    matrix = weight[..., 0, 0].contiguous()
    return _probe_operator(
        lambda: int8.QuantizedLinear(int8.QuantizedTensor.quantize(x), matrix, bias)[:],
        lambda: functional.linear(x, matrix, bias),
    ) and _probe_operator(
        lambda: int8.convolve_quantized(x, weight, bias),
        lambda: functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1),
    )


def _count_linear_flops(input_shape: Sequence[int], *_args: object, out_shape: Sequence[int], **_kwargs: object) -> int:
    return 2 * math.prod(input_shape) * out_shape[-1]


def _count_convolution_flops(
    input_shape: Sequence[int], *_args: object, out_shape: Sequence[int], **_kwargs: object
) -> int:
    """The packed weight is opaque, so the kernel's side is derived from the already padded input and the output."""
    kernel_side = input_shape[2] - out_shape[2] + 1
    return 2 * math.prod(out_shape) * input_shape[1] * kernel_side**2


def make_flop_formulas(include_int8: bool) -> dict[object, Callable[..., int]]:
    """Return the `custom_mapping` of `FlopCounterMode` for those private operators that pass their probes."""
    formulas: dict[object, Callable[..., int]] = {}
    if has_linear_operator(torch.float32):
        formulas[torch.ops.mkldnn._linear_pointwise] = _count_linear_flops
    if include_int8 and has_int8_operators():
        formulas[torch.ops.onednn.qlinear_pointwise] = _count_linear_flops
        formulas[torch.ops.onednn.qconv_pointwise] = _count_convolution_flops
    return formulas
