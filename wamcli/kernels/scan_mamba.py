"""The selective scan through the optional `mamba-ssm` package, with explicit separator tokens."""

import torch
from mamba_ssm.ops import selective_scan_interface
from torch import Tensor


def run_mamba_scan(
    u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, separator_delta: Tensor,
    vertical: bool,
) -> Tensor:  # fmt: skip
    """See `run_selective_scan`. Without CUDA, the package's slow reference scan runs, which tests the conversion."""

    def to_sequence(x: Tensor, separator_token: Tensor) -> Tensor:
        lines = (x.transpose(1, 2) if vertical else x).float()
        separators = separator_token.expand(*lines.shape[:2], 1, x.shape[-1])
        return torch.cat([lines, separators], 2).flatten(1, 2).mT.contiguous()

    scan = selective_scan_interface.selective_scan_fn if u.is_cuda else selective_scan_interface.selective_scan_ref
    zero = decay_rate.new_zeros(())
    with torch.autocast(u.device.type, enabled=False):
        y = scan(
            to_sequence(u, zero),
            to_sequence(delta, separator_delta),
            decay_rate,
            to_sequence(b, zero),
            to_sequence(c, zero),
            skip,
        )
    y = y.mT.unflatten(1, (u.shape[2 if vertical else 1], -1))[:, :, :-1].to(u.dtype)
    return y.transpose(1, 2) if vertical else y
