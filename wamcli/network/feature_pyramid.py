"""The feature pyramid that upsamples the backbone's maps to half resolution for the fine stage."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wamcli.kernels.linear import apply_linear
from wamcli.network.fine import FINE_CHANNELS, WINDOW_SIZE, crop_windows, extract_windows
from wamcli.network.layers import Conv, DepthwiseConv, Linear

# Up to this fraction of all cells, convolving their neighborhoods costs less than convolving the full map.
MAX_SPARSE_CELL_RATIO = 0.2


class _SubpixelConv(nn.Module):
    """A depthwise separable convolution followed by a 2x pixel shuffle."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.depthwise = DepthwiseConv(in_channels, 3, bias=False)
        self.pointwise = Linear(in_channels, 4 * out_channels, bias=False, kernel_dims=2)

    def forward(self, x: Tensor) -> Tensor:
        # With the outputs ordered (row, column, channel), the pixel shuffle copies contiguous channel vectors.
        weight = self.pointwise.weight.flatten(1).unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)
        shuffled = apply_linear(self.depthwise(x), weight).unflatten(-1, (2, -1)).transpose(2, 3)
        return shuffled.reshape(len(x), 2 * x.shape[1], 2 * x.shape[2], -1)


class Upsample(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = _SubpixelConv(in_channels, out_channels)
        self.norm = nn.GroupNorm(8, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(self.norm(self.conv(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class FeaturePyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up2 = Upsample(256, 128)
        self.conv7a = Conv(256, 128, 3, bias=False)
        self.conv7b = Conv(128, 128, 3, bias=False)
        self.up3 = Upsample(128, FINE_CHANNELS)
        self.conv8a = Conv(FINE_CHANNELS, FINE_CHANNELS, 3, bias=False)
        self.conv8b = Conv(FINE_CHANNELS, FINE_CHANNELS, 3)

    def _upsample_to_half(self, quarter: Tensor, eighth: Tensor) -> Tensor:
        x = functional.gelu(self.conv7a(torch.cat([quarter, self.up2(eighth)], -1)))
        return self.up3(functional.gelu(self.conv7b(x)))

    def forward(self, quarter: Tensor, eighth: Tensor) -> Tensor:
        """Fuse the 1/4 map (128 channels) and the 1/8 map (256 channels) into the 1/2 map (64 channels)."""
        return self.conv8b(functional.gelu(self.conv8a(self._upsample_to_half(quarter, eighth))))

    def compute_windows(self, quarter: Tensor, eighth: Tensor, batch_indices: Tensor, cells: Tensor) -> Tensor:
        """Return `extract_windows` of the output map. For sparse `cells`, the last two layers run only on crops."""
        if len(cells) > MAX_SPARSE_CELL_RATIO * eighth.shape[:3].numel():
            return extract_windows(self(quarter, eighth), batch_indices, cells)
        x, valid = crop_windows(self._upsample_to_half(quarter, eighth), batch_indices, cells, WINDOW_SIZE + 4)
        x = (functional.gelu(self.conv8a(x)) * valid)[:, 1:-1, 1:-1]
        return (self.conv8b(x) * valid[:, 1:-1, 1:-1])[:, 1:-1, 1:-1].flatten(1, 2)
