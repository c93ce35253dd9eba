"""Depthwise convolution with a custom CPU backward pass. At 7x7, torch's costs 20 times its forward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wamcli.kernels.jit import jit_kernel, to_numpy
from wamcli.kernels.threads import parallel_for


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = weight.shape[-1] // 2
    return functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, 1, padding, 1, len(weight)).permute(0, 2, 3, 1)


@jit_kernel
def _accumulate_weight_gradient(
    start: int, stop: int, padded: np.ndarray, grad: np.ndarray, channels: int, column_sums: np.ndarray
) -> None:
    """Add the weight gradient of kernel rows `start` to `stop` to `column_sums`; the caller reduces over columns.

    The last axis of every array is (column * channel), which makes the inner loop long.
    """
    row_count, row_length = grad.shape[1], grad.shape[2]
    for kernel_row in range(start, stop):
        for batch_index in range(len(grad)):
            for row in range(0, row_count, 2):
                # Processing two rows per iteration halves the memory traffic to `sums`.
                next_row, has_next_row = min(row + 1, row_count - 1), np.float32(row + 1 < row_count)
                grad0, grad1 = grad[batch_index, row], grad[batch_index, next_row]
                for kernel_column in range(column_sums.shape[1]):
                    sums = column_sums[kernel_row, kernel_column]
                    x0 = padded[batch_index, row + kernel_row, kernel_column * channels :]
                    x1 = padded[batch_index, next_row + kernel_row, kernel_column * channels :]
                    for k in range(row_length):
                        sums[k] += grad0[k] * x0[k] + has_next_row * grad1[k] * x1[k]


class _CpuDepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        channels, kernel_size = len(weight), weight.shape[-1]
        grad = grad.contiguous()
        padded = functional.pad(x, (0, 0) + (kernel_size // 2,) * 4)
        sums = torch.zeros(kernel_size, kernel_size, x.shape[2] * channels)
        parallel_for(
            _accumulate_weight_gradient,
            kernel_size,
            to_numpy(padded.flatten(2)),
            to_numpy(grad.flatten(2)),
            channels,
            sums.numpy(),
        )
        grad_weight = sums.unflatten(2, (-1, channels)).sum(2).permute(2, 0, 1)[:, None]
        return _convolve(grad, weight.flip(2, 3).to(grad.dtype), None), grad_weight, grad.sum((0, 1, 2))


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve the channels-last map `x` with `weight` (channel, 1, size, size), preserving its shape."""
    if torch.is_grad_enabled() and x.device.type == "cpu" and weight.shape[-1] > 3:
        return _CpuDepthwiseFunction.apply(x, weight, bias)
    return _convolve(x, weight, bias)
