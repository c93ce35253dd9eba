"""The context module: WovenMamba, AnchorCrossAttention and a feed-forward layer, in each stage."""

from torch import Tensor, nn

from wamcli.network.anchor_attention import AnchorCrossAttention
from wamcli.network.architecture import Architecture
from wamcli.network.layers import Linear, RMSNorm, apply_mask
from wamcli.network.woven_mamba import WovenMamba


class FeedForward(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = RMSNorm(channels)
        self.fc1 = Linear(channels, 4 * channels, kernel_dims=2)
        self.fc2 = Linear(4 * channels, channels, kernel_dims=2)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x + apply_mask(self.fc2(self.fc1.forward_with_gelu(self.norm(x))), mask)


class _AblatedLayer(nn.Module):
    """An identity that replaces an ablated layer, so that the other layers keep their indices in the state dict."""

    def forward(self, x: Tensor, _mask: Tensor | None) -> Tensor:
        return x


class ContextModule(nn.Module):
    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for _ in range(architecture.stage_count):
            self.layers += [
                WovenMamba(channels, architecture) if architecture.woven_mamba else _AblatedLayer(),
                AnchorCrossAttention(channels, architecture) if architecture.cross_attention else _AblatedLayer(),
                FeedForward(channels),
            ]

    def forward(self, x0: Tensor, x1: Tensor, mask0: Tensor | None, mask1: Tensor | None) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            if isinstance(layer, AnchorCrossAttention):
                x0, x1 = layer(x0, x1, mask0, mask1)
            else:
                x0, x1 = layer(x0, mask0), layer(x1, mask1)
        return x0, x1
