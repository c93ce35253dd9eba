"""The learned position encoding: an MLP on the normalized coordinates of each cell."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wamcli.network.layers import Linear


class _NormGelu(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.ln = nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(self.ln(x))


class PositionEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((2, 32), (32, 64), (64, 128), (128, 256)):
            layers += [Linear(in_channels, out_channels, kernel_dims=2), _NormGelu(out_channels), nn.Identity()]
        self.encoder = nn.Sequential(*layers, Linear(256, 256, kernel_dims=2))

    def forward(self, row_count: int, column_count: int, valid_size: Tensor) -> Tensor:
        """Return the (batch, row_count, column_count, 256) encoding.

        `valid_size` is (batch, 2): the column and row counts of each image without padding.
        """
        device = valid_size.device
        grid = torch.meshgrid(
            torch.arange(column_count, device=device), torch.arange(row_count, device=device), indexing="xy"
        )
        center = valid_size[:, None, None] / 2
        return self.encoder((torch.stack(grid, -1) - center) / center.amax(-1, keepdim=True))
