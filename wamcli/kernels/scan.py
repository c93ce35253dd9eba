"""The selective scan over the lines of a feature map: backend dispatch and the reference implementation."""

import os

import torch
from torch import Tensor

from wamcli.devices import can_run_triton, uses_cuda_fast_path
from wamcli.errors import InputError
from wamcli.kernels.scan_numba import run_numba_scan


def _select_cuda_backend(device: torch.device) -> str:
    if "WAM_CUDA_SCAN" in os.environ:
        return os.environ["WAM_CUDA_SCAN"]
    # The fast path is checked first, because torch.compile cannot trace `can_run_triton`.
    return "triton" if uses_cuda_fast_path(device) or can_run_triton(device) else "torch"


def run_selective_scan(
    u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, separator_delta: Tensor,
    vertical: bool,
) -> Tensor:  # fmt: skip
    """Compute `state = exp(delta * decay_rate) * state + delta * b * u` and `y = c . state + skip * u`, cell by cell.

    On CUDA, the environment variable WAM_CUDA_SCAN selects the backend: torch, triton or mamba.

    Args:
        u, delta: The input and the step size, (batch, row, column, channel).
        decay_rate: Mamba's A, (channel, state), negative.
        b, c: The input and output projections, (batch, row, column, state).
        skip: Mamba's D, (channel,).
        separator_delta: The step size, (channel,), of a token after every line. It has no input, so it only decays
            the state.
        vertical: Whether the lines are columns instead of rows.

    Returns:
        y, with the shape and dtype of `u`.
    """
    backend = _select_cuda_backend(u.device) if u.is_cuda else "torch"
    try:
        if backend == "torch":
            scan = run_numba_scan if u.device.type == "cpu" else run_torch_scan
        elif backend == "triton":
            from wamcli.kernels.scan_triton import run_triton_scan as scan
        elif backend == "mamba":
            from wamcli.kernels.scan_mamba import run_mamba_scan as scan
        else:
            raise InputError(f"WAM_CUDA_SCAN={backend}: expected torch, triton or mamba")
    except ImportError as error:
        raise InputError(f"WAM_CUDA_SCAN={backend}: {error}; use torch, or triton or mamba if installed") from error
    return scan(u, delta, decay_rate, b, c, skip, separator_delta, vertical)


def run_torch_scan(
    u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, separator_delta: Tensor,
    vertical: bool,
) -> Tensor:  # fmt: skip
    """Compute `run_selective_scan` in plain torch on any device. This is the reference for the kernels.

    The recurrence is linear, so all lines advance in parallel: a first pass from zero states yields the true start
    state of every line, and a second pass computes the outputs from those.
    """
    dtype = u.dtype
    u, delta, b, c = (
        x.to(decay_rate.dtype).transpose(1, 2) if vertical else x.to(decay_rate.dtype) for x in (u, delta, b, c)
    )
    delta_u, separator_decay = delta * u, torch.exp(separator_delta[:, None] * decay_rate)

    def advance_state(state: Tensor, position: int) -> Tensor:
        decay = torch.exp(delta[:, :, position, :, None] * decay_rate)
        return decay * state + delta_u[:, :, position, :, None] * b[:, :, position, None]

    end_states = u.new_zeros(*u.shape[:2], *decay_rate.shape)
    for position in range(u.shape[2]):
        end_states = advance_state(end_states, position)
    line_decay = torch.exp(delta.sum(2)[..., None] * decay_rate)
    start_states = [torch.zeros_like(end_states[:, 0])]
    for line in range(u.shape[1] - 1):
        start_states.append((line_decay[:, line] * start_states[-1] + end_states[:, line]) * separator_decay)
    state, outputs = torch.stack(start_states, 1), []
    for position in range(u.shape[2]):
        state = advance_state(state, position)
        outputs.append((state * c[:, :, position, None]).sum(-1))
    y = (torch.stack(outputs, 2) + skip * u).to(dtype)
    return y.transpose(1, 2) if vertical else y
