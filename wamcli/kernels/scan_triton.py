"""The selective scan on CUDA; `run_selective_scan` documents the operands.

A program scans one line for one block of channels. The recurrence is linear, so a first pass computes the increment
that each line adds to the state, a short recurrence over the lines yields their true start states, and a second pass
computes the outputs from those. The backward pass has the same structure. `d` indexes channels, and `n` states.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 32  # channels
ScanOutputs = tuple[Tensor, Tensor, Tensor]


@triton.jit
def _load_float32(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32)


@triton.jit
def _compute_offsets(
    line_count: int,
    line_length: int,
    line_stride: int,
    channels: int,
    block_size: tl.constexpr,
    state_size: tl.constexpr,
) -> Any:
    """Return this program's first cell, `d`, `n`, and its offsets in (channel, state) and (line, channel, state)."""
    job = tl.program_id(0).to(tl.int64)
    first_cell = job // line_count * line_count * line_length + job % line_count * line_stride
    d, n = tl.program_id(1) * block_size + tl.arange(0, block_size), tl.arange(0, state_size)
    tile = d[:, None] * state_size + n[None, :]
    return first_cell, d, n, tile, job * channels * state_size + tile


@triton.jit
def _scan_lines_kernel(
    u: tl.tensor, delta: tl.tensor, decay_rate: tl.tensor, b: tl.tensor, c: tl.tensor, line_states: tl.tensor,
    y: tl.tensor, line_count: int, line_length: int, line_stride: int, position_stride: int, channels: int,
    block_size: tl.constexpr, state_size: tl.constexpr, write_output: tl.constexpr,
) -> None:  # fmt: skip
    """Scan from `line_states`. Write `y` if `write_output` is set; otherwise store the end states in `line_states`."""
    first_cell, d, n, tile, line_tile = _compute_offsets(
        line_count, line_length, line_stride, channels, block_size, state_size
    )
    a, state = tl.load(decay_rate + tile), tl.load(line_states + line_tile)
    for position in range(line_length):
        cell = first_cell + position * position_stride
        cell_delta = _load_float32(delta + cell * channels + d)
        delta_u = cell_delta * _load_float32(u + cell * channels + d)
        state = (
            tl.exp(cell_delta[:, None] * a) * state
            + delta_u[:, None] * _load_float32(b + cell * state_size + n)[None, :]
        )
        if write_output:
            tl.store(y + cell * channels + d, tl.sum(state * _load_float32(c + cell * state_size + n)[None, :], 1))
    if not write_output:
        tl.store(line_states + line_tile, state)


@triton.jit
def _chain_lines_kernel(
    decays: tl.tensor,
    increments: tl.tensor,
    out: tl.tensor,
    line_count: int,
    state_count: int,
    block_size: tl.constexpr,
) -> None:
    """Compute `out[0] = 0` and `out[line + 1] = decays[line] * out[line] + increments[line]`."""
    first_offsets = (
        tl.program_id(0).to(tl.int64) * line_count * state_count
        + tl.program_id(1) * block_size
        + tl.arange(0, block_size)
    )
    value = tl.zeros((block_size,), tl.float32)
    for line in range(line_count):
        offsets = first_offsets + line * state_count
        tl.store(out + offsets, value)
        value = tl.load(decays + offsets) * value + tl.load(increments + offsets)


@triton.jit
def _recompute_states_kernel(
    u: tl.tensor, delta: tl.tensor, decay_rate: tl.tensor, b: tl.tensor, c: tl.tensor, start_states: tl.tensor,
    grad_y: tl.tensor, cell_states: tl.tensor, grad_start_states: tl.tensor,
    line_count: int, line_length: int, line_stride: int, position_stride: int, channels: int,
    block_size: tl.constexpr, state_size: tl.constexpr,
) -> None:  # fmt: skip
    """Store the state before each cell, and the gradient of each start state from the outputs of its line only."""
    first_cell, d, n, tile, line_tile = _compute_offsets(
        line_count, line_length, line_stride, channels, block_size, state_size
    )
    a, state = tl.load(decay_rate + tile), tl.load(start_states + line_tile)
    cumulative_decay = tl.full((block_size, state_size), 1, tl.float32)
    grad_state = tl.zeros((block_size, state_size), tl.float32)
    for position in range(line_length):
        cell = first_cell + position * position_stride
        tl.store(cell_states + cell * channels * state_size + tile, state)
        cell_delta = _load_float32(delta + cell * channels + d)
        delta_u, decay = cell_delta * _load_float32(u + cell * channels + d), tl.exp(cell_delta[:, None] * a)
        state = decay * state + delta_u[:, None] * _load_float32(b + cell * state_size + n)[None, :]
        cumulative_decay *= decay
        grad_state += (
            cumulative_decay
            * _load_float32(grad_y + cell * channels + d)[:, None]
            * _load_float32(c + cell * state_size + n)[None, :]
        )
    tl.store(grad_start_states + line_tile, grad_state)


@triton.jit
def _scan_lines_backward_kernel(
    u: tl.tensor, delta: tl.tensor, decay_rate: tl.tensor, b: tl.tensor, c: tl.tensor, cell_states: tl.tensor,
    grad_y: tl.tensor, grad_end_states: tl.tensor, grad_u: tl.tensor, grad_delta: tl.tensor, grad_rate: tl.tensor,
    grad_b: tl.tensor, grad_c: tl.tensor,
    line_count: int, line_length: int, line_stride: int, position_stride: int, channels: int,
    block_size: tl.constexpr, state_size: tl.constexpr,
) -> None:  # fmt: skip
    first_cell, d, n, tile, line_tile = _compute_offsets(
        line_count, line_length, line_stride, channels, block_size, state_size
    )
    a = tl.load(decay_rate + tile)
    grad_state = tl.load(grad_end_states + line_tile)
    grad_a = tl.zeros((block_size, state_size), tl.float32)
    for reverse_position in range(line_length):
        cell = first_cell + (line_length - 1 - reverse_position) * position_stride
        offsets = cell * channels + d
        partial_offsets = (cell * (channels // block_size) + tl.program_id(1)) * state_size + n
        cell_delta = _load_float32(delta + offsets)
        cell_u = _load_float32(u + offsets)
        cell_grad_y = _load_float32(grad_y + offsets)
        cell_b, delta_u = _load_float32(b + cell * state_size + n)[None, :], (cell_delta * cell_u)[:, None]
        decay = tl.exp(cell_delta[:, None] * a)
        decayed_state = decay * _load_float32(cell_states + cell * channels * state_size + tile)
        grad_state += cell_grad_y[:, None] * _load_float32(c + cell * state_size + n)[None, :]
        grad_delta_u = tl.sum(grad_state * cell_b, 1)
        tl.store(grad_c + partial_offsets, tl.sum(cell_grad_y[:, None] * (decayed_state + delta_u * cell_b), 0))
        tl.store(grad_b + partial_offsets, tl.sum(grad_state * delta_u, 0))
        tl.store(grad_u + offsets, grad_delta_u * cell_delta)
        tl.store(grad_delta + offsets, grad_delta_u * cell_u + tl.sum(grad_state * decayed_state * a, 1))
        grad_a += grad_state * decayed_state * cell_delta[:, None]
        grad_state *= decay
    tl.store(grad_rate + line_tile, grad_a)


def _chain_lines(decays: Tensor, increments: Tensor) -> Tensor:
    out, state_count = torch.empty_like(increments), increments[0, 0].numel()
    _chain_lines_kernel[len(increments), state_count // BLOCK_SIZE](
        decays, increments, out, increments.shape[1], state_count, BLOCK_SIZE, num_warps=1
    )
    return out


def _make_launch_arguments(u: Tensor, decay_rate: Tensor, vertical: bool) -> tuple[tuple[int, int], tuple[int, ...]]:
    """Return the launch grid and the kernel arguments from `line_count` to `state_size`."""
    batch_size, row_count, column_count, channels = u.shape
    line_layout = (column_count, row_count, 1, column_count) if vertical else (row_count, column_count, column_count, 1)
    grid = batch_size * line_layout[0], channels // BLOCK_SIZE
    return grid, (*line_layout, channels, BLOCK_SIZE, decay_rate.shape[1])


def _allocate_outputs(
    u: Tensor, _delta: Tensor, _decay_rate: Tensor, _b: Tensor, _c: Tensor, line_decay: Tensor, *_: Any
) -> ScanOutputs:
    return torch.empty_like(u), torch.empty_like(line_decay), torch.empty_like(line_decay)


def _allocate_gradients(
    _grad_y: Tensor, u: Tensor, delta: Tensor, decay_rate: Tensor, _b: Tensor, _c: Tensor, line_decay: Tensor, *_: Any
) -> list[Tensor]:
    """Allocate the gradients of u and delta, of b and c per channel block, and of the rate and start state per line."""
    per_block_shape = *u.shape[:3], u.shape[3] // BLOCK_SIZE, decay_rate.shape[1]
    shapes = per_block_shape, per_block_shape, line_decay.shape, line_decay.shape
    return [*map(torch.empty_like, (u, delta)), *map(decay_rate.new_empty, shapes)]


# Both passes are custom operators, so that they cause no graph break in torch.compile.
@torch.library.custom_op("wam::scan", mutates_args=())
def _scan_forward(
    u: Tensor,
    delta: Tensor,
    decay_rate: Tensor,
    b: Tensor,
    c: Tensor,
    line_decay: Tensor,
    separator_decay: Tensor,
    vertical: bool,
) -> ScanOutputs:
    """Return y, and the state increment and start state of each line. `line_decay` is the total decay of each line."""
    grid, layout = _make_launch_arguments(u, decay_rate, vertical)
    y, increments = torch.empty_like(u), torch.zeros_like(line_decay)
    with torch.cuda.device_of(u):
        _scan_lines_kernel[grid](u, delta, decay_rate, b, c, increments, y, *layout, False, num_warps=1)
        start_states = _chain_lines(line_decay * separator_decay, increments * separator_decay)
        _scan_lines_kernel[grid](u, delta, decay_rate, b, c, start_states, y, *layout, True, num_warps=1)
    return y, increments, start_states


@torch.library.custom_op("wam::scan_back", mutates_args=())
def _scan_backward(
    grad_y: Tensor, u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, line_decay: Tensor,
    separator_decay: Tensor, start_states: Tensor, vertical: bool,
) -> list[Tensor]:  # fmt: skip
    grid, layout = _make_launch_arguments(u, decay_rate, vertical)
    inputs, grad_y = (u, delta, decay_rate, b, c), grad_y.contiguous()
    grad_u, grad_delta, grad_b, grad_c, grad_rate, grad_start_states = _allocate_gradients(grad_y, *inputs, line_decay)
    cell_states = u.new_empty(*u.shape, decay_rate.shape[1])
    with torch.cuda.device_of(u):
        _recompute_states_kernel[grid](
            *inputs, start_states, grad_y, cell_states, grad_start_states, *layout, num_warps=1
        )
        grad_next_start = _chain_lines((line_decay * separator_decay).flip(1), grad_start_states.flip(1)).flip(1)
        outputs = grad_u, grad_delta, grad_rate, grad_b, grad_c
        _scan_lines_backward_kernel[grid](
            *inputs, cell_states, grad_y, grad_next_start * separator_decay, *outputs, *layout, num_warps=1
        )
    return [grad_u, grad_delta, grad_b, grad_c, grad_rate, grad_next_start]


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: ScanOutputs) -> None:
    ctx.save_for_backward(*inputs[:-1], *output[1:])
    ctx.vertical = inputs[-1]


def _compute_gradients(ctx: Any, grad_y: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, line_decay, separator_decay, increments, start_states = ctx.saved_tensors
    grad_u, grad_delta, grad_b, grad_c, grad_rate, grad_next_start = _scan_backward(
        grad_y, *inputs, line_decay, separator_decay, start_states, ctx.vertical
    )
    grad_separator_decay = (grad_next_start * (line_decay * start_states + increments)).sum((0, 1))
    return grad_u, grad_delta, grad_rate.sum((0, 1)), grad_b.sum(3), grad_c.sum(3), None, grad_separator_decay, None


_scan_forward.register_fake(_allocate_outputs)
_scan_backward.register_fake(_allocate_gradients)
_scan_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def run_triton_scan(
    u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, separator_delta: Tensor,
    vertical: bool,
) -> Tensor:  # fmt: skip
    """Compute `run_selective_scan` on CUDA."""
    if u.shape[-1] % BLOCK_SIZE:
        raise ValueError(f"the Triton scan requires a multiple of {BLOCK_SIZE} channels, got {u.shape[-1]}")
    inputs = (tensor.contiguous() for tensor in (u, delta, decay_rate, b.float(), c.float()))
    # Detached, because the backward kernels already include this decay in the gradients of delta and decay_rate.
    line_decay = torch.exp(delta.float().sum(1 if vertical else 2)[..., None] * decay_rate).detach()
    y = _scan_forward(*inputs, line_decay, torch.exp(separator_delta[:, None] * decay_rate), vertical)[0]
    return (y + skip * u).to(u.dtype)
