"""Matrix products and convolutions in 8-bit integers, for x86 processors without bfloat16.

Quantization is dynamic and needs no calibration: every input channel is quantized over its actual range, and its
scale is folded into the weights.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wamcli.kernels.jit import fmax, jit_kernel, to_numpy
from wamcli.kernels.threads import parallel_for

MAX_QUANTIZED_INPUT = 255
MAX_QUANTIZED_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which 127 would overflow.
ROW_CHUNK_COUNT = 16  # Fixed, so that sums do not depend on the thread count.
GELU_CLAMP_LIMIT = np.float32(4)
# Least-squares fit of (normal CDF - 1/2) / x in powers of x^2, for |x| <= GELU_CLAMP_LIMIT. The GELU error is 2e-4.
_GELU_POLYNOMIAL = tuple(
    map(np.float32, (0.39773624, -6.4391264e-2, 8.6979397e-3, -8.0003652e-4, 4.6630303e-5, -1.5368548e-6, 2.1657143e-8))
)
# The last arguments of the oneDNN operators: output scale, zero point and dtype, and no fused activation.
_OUTPUT_ARGUMENTS: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
Array = np.ndarray


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions:
    """The thresholds that select the layers to run in int8."""

    break_even_out_channels: int = 40  # Quantizing an input costs as much as int8 saves on this many output channels.
    break_even_product_count: float = 1e8  # Preparing a layer costs as much as int8 saves on this many multiplications.
    min_fan_in: int = 64  # Inputs per output. Excludes the stem, whose filters must stay invariant to brightness.


QUANTIZATION_OPTIONS = QuantizationOptions()


def should_quantize(x: Tensor, weight: Tensor, options: QuantizationOptions = QUANTIZATION_OPTIONS) -> bool:
    """Return whether the layer with the channels-last input `x` and `weight` is faster in int8."""
    fan_in = weight.numel() // len(weight)
    net_product_count = x.numel() // x.shape[-1] * fan_in * (len(weight) - options.break_even_out_channels)
    return fan_in >= options.min_fan_in and net_product_count > options.break_even_product_count


@jit_kernel
def _apply_gelu(row: Array) -> None:
    """Apply an approximate GELU in place, about three times as fast as oneDNN's exact one."""
    c0, c1, c2, c3, c4, c5, c6 = _GELU_POLYNOMIAL
    for channel in range(len(row)):
        clamped = -fmax(-fmax(row[channel], -GELU_CLAMP_LIMIT), -GELU_CLAMP_LIMIT)
        square = clamped * clamped
        slope = (((((c6 * square + c5) * square + c4) * square + c3) * square + c2) * square + c1) * square + c0
        row[channel] *= np.float32(0.5) + clamped * slope


@jit_kernel
def _compute_channel_statistics(start: int, stop: int, x: Array, gelu: bool, chunk_statistics: Array) -> None:
    """Accumulate the negated minimum, maximum, sum and sum of squares of `x` (row, channel) per chunk of rows.

    `chunk_statistics` is (chunk, 4, channel). If `gelu` is set, a GELU is first applied to `x` in place.
    """
    chunk_count = len(chunk_statistics)
    for chunk in range(start, stop):
        statistics = chunk_statistics[chunk].copy()  # A local copy avoids false sharing between threads.
        negated_min, maximum, total, square_sums = statistics[0], statistics[1], statistics[2], statistics[3]
        for row_index in range(len(x) * chunk // chunk_count, len(x) * (chunk + 1) // chunk_count):
            row = x[row_index]
            if gelu:
                _apply_gelu(row)
            for channel in range(len(row)):
                value = row[channel]
                negated_min[channel] = fmax(negated_min[channel], -value)
                maximum[channel] = fmax(maximum[channel], value)
                total[channel] += value
                square_sums[channel] += value * value
        chunk_statistics[chunk] = statistics


@jit_kernel
def _quantize_rows(start: int, stop: int, x: Array, minimum: Array, scale: Array, quantized: Array) -> None:
    inverse_scale = np.float32(1) / scale
    for row in range(start, stop):
        values, quantized_row = x[row], quantized[row]
        for channel in range(len(values)):
            quantized_row[channel] = np.int32(
                (values[channel] - minimum[channel]) * inverse_scale[channel] + np.float32(0.5)
            )


@jit_kernel
def _quantize_weight_rows(
    start: int, stop: int, weight: Array, scale: Array, mean: Array, quantized_mean: Array, quantized: Array,
    weight_scale: Array, bias_correction: Array,
) -> None:  # fmt: skip
    """Quantize rows of `weight * scale`. `bias_correction` cancels the rounding error at the mean input."""
    for out_channel in range(start, stop):
        row, quantized_row, max_magnitude = weight[out_channel], quantized[out_channel], np.float32(1e-30)
        for k in range(len(row)):
            max_magnitude = fmax(max_magnitude, abs(row[k] * scale[k]))
        row_scale, total = max_magnitude / np.float32(MAX_QUANTIZED_WEIGHT), np.float32(0)
        for k in range(len(row)):
            quantized_weight = np.rint(row[k] * scale[k] / row_scale)
            quantized_row[k] = np.int32(quantized_weight)
            total += row[k] * mean[k] - row_scale * quantized_weight * quantized_mean[k]
        weight_scale[out_channel], bias_correction[out_channel] = row_scale, total


@dataclass(frozen=True)
class QuantizedTensor:
    """A channels-last tensor approximated by `minimum + scale * quantized`. The arrays have shape (channel,)."""

    quantized: Tensor  # uint8
    minimum: Array
    scale: Array
    mean: Array
    square_sums: Array  # computed before quantization

    @classmethod
    def quantize(cls, x: Tensor, gelu: bool = False) -> "QuantizedTensor":
        """Quantize `x`. If `gelu` is set, a GELU is applied first, which may overwrite `x`."""
        rows = to_numpy(x).reshape(-1, x.shape[-1])
        chunk_statistics = np.zeros((ROW_CHUNK_COUNT, 4, x.shape[-1]), np.float32)
        chunk_statistics[:, :2] = -3e38
        parallel_for(_compute_channel_statistics, ROW_CHUNK_COUNT, rows, gelu, chunk_statistics)
        negated_min, maximum = chunk_statistics[:, :2].max(0)
        total, square_sums = chunk_statistics[:, 2:].sum(0)
        scale = (negated_min + maximum + 1e-12) / MAX_QUANTIZED_INPUT
        quantized = torch.empty(x.shape, dtype=torch.uint8)
        parallel_for(_quantize_rows, len(rows), rows, -negated_min, scale, quantized.numpy().reshape(rows.shape))
        return cls(quantized, -negated_min, scale, total / len(rows), square_sums)


def _quantize_weights(x: QuantizedTensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the int8 weight, scales, zero points and bias for oneDNN. `weight` is (out channel, ..., in channel)."""
    rows = to_numpy(weight).reshape(len(weight), -1)
    input_statistics = (
        np.tile(statistic, rows.shape[1] // len(statistic))
        for statistic in (x.scale, x.mean, (x.mean - x.minimum) / x.scale)
    )
    quantized = torch.empty(weight.shape, dtype=torch.int8)
    weight_scale, bias_correction = torch.empty(2, len(weight))
    outputs = quantized.numpy().reshape(rows.shape), weight_scale.numpy(), bias_correction.numpy()
    _quantize_weight_rows(0, len(rows), rows, *input_statistics, *outputs)
    zero_points = torch.zeros(len(weight), dtype=torch.long)
    return quantized, weight_scale, zero_points, bias_correction if bias is None else bias_correction + bias


class QuantizedLinear:
    """A lazy `x @ weight.T + bias` with prepacked weights. Slicing computes the selected rows."""

    def __init__(self, x: QuantizedTensor, weight: Tensor, bias: Tensor | None = None) -> None:
        quantized_weight, *parameters = _quantize_weights(x, weight, bias)
        self._quantized_input = x.quantized
        self._weight_arguments = (torch.ops.onednn.qlinear_prepack(quantized_weight, None), *parameters)

    def __getitem__(self, rows: slice) -> Tensor:
        quantized = self._quantized_input[rows]
        flat_output = torch.ops.onednn.qlinear_pointwise(
            quantized.flatten(0, -2), 1.0, 0, *self._weight_arguments, *_OUTPUT_ARGUMENTS
        )
        return flat_output.unflatten(0, quantized.shape[:-1])


def convolve_quantized(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve the channels-last map `x` in int8, with zero padding that preserves height and width."""
    # The quantized value 0 does not represent 0.0, so `x` is padded before quantization.
    padded = QuantizedTensor.quantize(torch.nn.functional.pad(x, (0, 0, *[weight.shape[-1] // 2] * 4)))
    quantized_weight, weight_scale, zero_points, corrected_bias = _quantize_weights(
        padded, weight.permute(0, 2, 3, 1), bias
    )
    image, conv_arguments = padded.quantized.permute(0, 3, 1, 2), ([1, 1], [0, 0], [1, 1], 1)
    packed_weight = torch.ops.onednn.qconv_prepack(
        quantized_weight.permute(0, 3, 1, 2), weight_scale, 1.0, 0, *conv_arguments, image.shape
    )
    result = torch.ops.onednn.qconv_pointwise(
        image, 1.0, 0, packed_weight, weight_scale, zero_points, corrected_bias, *conv_arguments, *_OUTPUT_ARGUMENTS
    )
    return result.permute(0, 2, 3, 1)
