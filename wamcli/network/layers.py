"""Channels-last layers whose parameters have the shapes that the checkpoint uses."""

from typing import Any

import torch
from torch import Tensor, nn

from wamcli.kernels import int8
from wamcli.kernels.depthwise import convolve_depthwise
from wamcli.kernels.int8 import QuantizedTensor
from wamcli.kernels.linear import apply_float_linear, apply_linear, uses_int8


class Linear(nn.Linear):
    """A linear layer whose weight has `kernel_dims` trailing dimensions of size 1, like that of a 1x1 convolution."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True, kernel_dims: int = 0) -> None:
        super().__init__(in_channels, out_channels, bias)
        self.weight = nn.Parameter(self.weight.detach().view(out_channels, in_channels, *[1] * kernel_dims))

    def forward(self, x: Tensor | QuantizedTensor) -> Tensor:
        return apply_linear(x, self.weight.flatten(1), self.bias)

    def forward_with_gelu(self, x: Tensor) -> Tensor | QuantizedTensor:
        """Apply this layer and a GELU. The result may be quantized, so it must be the input of a linear layer."""
        if len(x) == 1 and uses_int8(x, self.weight):
            return QuantizedTensor.quantize(self(x), gelu=True)
        return apply_float_linear(x, self.weight.flatten(1), self.bias, "gelu")


class Conv(nn.Conv2d):
    """A convolution with zero padding that preserves height and width."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if uses_int8(x, self.weight):
            return int8.convolve_quantized(x, self.weight, self.bias)
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class DepthwiseConv(nn.Conv2d):
    def __init__(self, channels: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve_depthwise(x, self.weight, self.bias)


class PatchEmbedding(nn.Conv2d):
    """A convolution whose stride equals `kernel_size`, computed as a matrix product."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride=kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        kernel_size = self.stride[0]
        patches = (
            x.flatten(2).unflatten(2, (-1, kernel_size * x.shape[3])).unflatten(1, (-1, kernel_size)).transpose(2, 3)
        )
        return apply_linear(patches.flatten(3), self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)


class _RMSNormFunction(torch.autograd.Function):
    """Compute x / rms(x) in few passes over x. On the CPU, torch's version is a chain of float32 operations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.rsqrt(norm.square() / x.shape[-1] + 1e-5).to(x.dtype)
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        projection = (grad * y).sum(-1, keepdim=True) / y.shape[-1]
        return torch.addcmul(grad, y, projection, value=-1).mul_(scale)


class RMSNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return _RMSNormFunction.apply(x) * self.weight.to(x.dtype)


def apply_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the padded cells of the map `x`. `mask` is (batch, row, column), true on valid cells."""
    return x if mask is None else x * mask[..., None].to(x.dtype)
