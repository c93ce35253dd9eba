"""WovenMamba: a selective scan along the rows, followed by a scan of its result along the columns."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from wamcli.kernels.linear import apply_linear
from wamcli.kernels.scan import run_selective_scan
from wamcli.network.architecture import Architecture
from wamcli.network.layers import DepthwiseConv, Linear, RMSNorm, apply_mask

INNER_CHANNELS = 512
DELTA_RANK = 16
STATE_SIZE = 8
SEPARATOR_DELTA_OFFSET = 6.0  # Added to the delta bias, before the softplus, for the token between two scan lines.


class WovenMamba(nn.Module):
    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        self.separators = architecture.separators
        self.in_norm = RMSNorm(channels)
        self.in_proj = Linear(channels, 2 * INNER_CHANNELS, bias=False, kernel_dims=2)
        for axis in "hv":
            delta_proj = Linear(DELTA_RANK, INNER_CHANNELS, kernel_dims=1)
            nn.init.uniform_(delta_proj.weight, -0.01, 0.01)
            initial_delta = torch.empty(INNER_CHANNELS).uniform_(math.log(0.001), math.log(0.4)).exp()
            delta_proj.bias = nn.Parameter(initial_delta.expm1().log())
            self.add_module(f"{axis}_conv", DepthwiseConv(INNER_CHANNELS, 3))
            self.add_module(
                f"{axis}_x_proj", Linear(INNER_CHANNELS, DELTA_RANK + 2 * STATE_SIZE, bias=False, kernel_dims=1)
            )
            self.add_module(f"{axis}_dt_proj", delta_proj)
            self.register_parameter(
                f"A_{axis}_log", nn.Parameter(torch.arange(1.0, STATE_SIZE + 1).log().repeat(INNER_CHANNELS, 1))
            )
            self.register_parameter(f"{axis}_D", nn.Parameter(torch.ones(INNER_CHANNELS)))
        self.mid_norm = None if architecture.summed_scans else RMSNorm(INNER_CHANNELS)
        self.out_proj = Linear(INNER_CHANNELS, channels, bias=False, kernel_dims=2)

    def _scan_axis(self, x: Tensor, mask: Tensor | None, axis: str) -> Tensor:
        """Scan the map `x` along rows if `axis` is "h", or along columns if it is "v"."""
        delta_proj = getattr(self, f"{axis}_dt_proj")
        u = apply_mask(functional.silu(getattr(self, f"{axis}_conv")(apply_mask(x, mask))), mask)
        low_rank_delta, b, c = getattr(self, f"{axis}_x_proj")(u).split([DELTA_RANK, STATE_SIZE, STATE_SIZE], -1)
        delta = apply_mask(functional.softplus(delta_proj(low_rank_delta)), mask)
        decay_rate = -getattr(self, f"A_{axis}_log").exp()
        separator_delta = functional.softplus(delta_proj.bias + SEPARATOR_DELTA_OFFSET) * self.separators
        # Both c and u are zero on padded cells, so the output needs no mask.
        return run_selective_scan(u, delta, decay_rate, b, c, getattr(self, f"{axis}_D"), separator_delta, axis == "v")

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        normalized = self.in_norm(x)
        hidden_weight, gate_weight = self.in_proj.weight.flatten(1).chunk(2)
        hidden = apply_linear(normalized, hidden_weight)
        if self.mid_norm is None:
            hidden = self._scan_axis(hidden, mask, "h") + self._scan_axis(hidden, mask, "v")
        else:
            hidden = self._scan_axis(self.mid_norm(self._scan_axis(hidden, mask, "h")), mask, "v")
        return x + self.out_proj(hidden * functional.silu(apply_linear(normalized, gate_weight)))
