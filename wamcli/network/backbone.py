"""The backbone: the first two stages of ConvNeXt V2 Nano."""

import torch
from torch import Tensor, nn

from wamcli.kernels.int8 import QuantizedTensor
from wamcli.kernels.linear import apply_linear
from wamcli.network.layers import DepthwiseConv, Linear, PatchEmbedding


class GlobalResponseNorm(nn.Module):
    """The parameters of global response normalization (GRN): a gain per image and channel, and a bias."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, 1, channels))
        self.beta = nn.Parameter(torch.zeros(1, 1, 1, channels))

    def compute_gain(self, x: Tensor | QuantizedTensor) -> Tensor:
        """Return the (batch, 1, channel) factor by which GRN multiplies the map `x`."""
        if isinstance(x, QuantizedTensor):
            square_sums = torch.from_numpy(x.square_sums)[None, None]
        else:  # On the CPU, torch vectorizes a sum over rows but not a norm.
            square_sums = (x * x).sum(1).float().sum(1, keepdim=True)
        norms = (square_sums + 1e-20).sqrt()
        return 1 + self.gamma.flatten() * norms / (norms.mean(-1, keepdim=True) + 1e-6)


class ConvNeXtBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dwconv = DepthwiseConv(channels, 7)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.pwconv1 = Linear(channels, 4 * channels)
        self.grn = GlobalResponseNorm(4 * channels)
        self.pwconv2 = Linear(4 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.pwconv2.weight
        bias = self.pwconv2.bias + (weight * self.grn.beta.flatten()).sum(1)
        hidden = self.pwconv1.forward_with_gelu(self.norm(self.dwconv(x)))
        # GRN is folded into a per-image copy of the `pwconv2` weight, which saves two passes over `hidden`.
        scaled_weights = weight * self.grn.compute_gain(hidden)
        if isinstance(hidden, QuantizedTensor) or len(x) == 1:
            return x + apply_linear(hidden, scaled_weights[0], bias)
        return x + torch.baddbmm(bias, hidden.flatten(1, 2), scaled_weights.mT).view(x.shape)


class ConvNeXt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.downsample_layers = nn.ModuleList(
            [
                nn.Sequential(PatchEmbedding(3, 80, 4), nn.LayerNorm(80, eps=1e-6)),
                nn.Sequential(nn.LayerNorm(80, eps=1e-6), PatchEmbedding(80, 160, 2)),
            ]
        )
        self.stages = nn.ModuleList(
            nn.Sequential(ConvNeXtBlock(channels), ConvNeXtBlock(channels)) for channels in (80, 160)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        quarter = self.stages[0](self.downsample_layers[0](images))
        return quarter, self.stages[1](self.downsample_layers[1](quarter))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cnn = ConvNeXt()
        self.lin_4 = Linear(80, 128, kernel_dims=2)
        self.lin_8 = Linear(160, 256, kernel_dims=2)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the 1/4 and 1/8 maps of `images` (batch, height, width, 3).

        `lin_4` is not applied to the 1/4 map, because only the fine stage needs it.
        """
        quarter, eighth = self.cnn(images)
        return quarter, self.lin_8(eighth)
