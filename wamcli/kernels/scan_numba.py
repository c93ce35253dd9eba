"""The selective scan on the CPU; `run_selective_scan` documents the operands.

A job is one block of channels of one image, and the inner loops run over that block. A tile holds one value per state
and channel of a block. `d` indexes the channels of a block, `n` the states, and `k` a tile.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wamcli.kernels.jit import LOG2_E, exp2, jit_kernel, to_numpy
from wamcli.kernels.threads import parallel_for

BLOCK_SIZE = 128  # channels
STATE_SIZE = 8
TILE_SIZE = STATE_SIZE * BLOCK_SIZE
Array = np.ndarray
# Offsets into the scratch array of the backward pass, which starts with the gradient of the state.
_RATE, _GRAD_RATE = TILE_SIZE, 2 * TILE_SIZE
_DELTA, _DELTA_U, _GRAD_Y, _GRAD_DELTA_U, _GRAD_DELTA, _SCRATCH_SIZE = (
    3 * TILE_SIZE + index * BLOCK_SIZE for index in range(6)
)


@jit_kernel
def _scan_forward(
    start: int, stop: int, u: Array, delta: Array, decay_rate: Array, b: Array, c: Array, skip: Array,
    separator_decay: Array, vertical: bool, y: Array, start_states: Array,
) -> None:  # fmt: skip
    block_count = u.shape[3]
    line_count, line_length = (u.shape[2], u.shape[1]) if vertical else (u.shape[1], u.shape[2])
    for job in range(start, stop):
        batch_index, block = job // block_count, job % block_count
        log2_rate, block_skip = decay_rate[block] * LOG2_E, skip[block]
        state = np.zeros(TILE_SIZE, np.float32)
        for line in range(line_count):
            start_states[job, line] = state
            for position in range(line_length):
                row, column = (position, line) if vertical else (line, position)
                cell_u, cell_delta = u[batch_index, row, column, block], delta[batch_index, row, column, block]
                cell_b = b[batch_index, row, column]
                cell_c = c[batch_index, row, column]
                cell_y = y[batch_index, row, column, block]
                for d in range(BLOCK_SIZE):
                    channel_delta = cell_delta[d]
                    delta_u = channel_delta * cell_u[d]
                    total = block_skip[d] * cell_u[d]
                    for n in range(STATE_SIZE):
                        new_state = (
                            exp2(channel_delta * log2_rate[n * BLOCK_SIZE + d]) * state[n * BLOCK_SIZE + d]
                            + delta_u * cell_b[n]
                        )
                        state[n * BLOCK_SIZE + d] = new_state
                        total += cell_c[n] * new_state
                    cell_y[d] = total
            state *= separator_decay[block]


@jit_kernel
def _scan_backward(
    start: int, stop: int, u: Array, delta: Array, decay_rate: Array, b: Array, c: Array, skip: Array,
    separator_decay: Array, vertical: bool, start_states: Array, grad_y: Array, grad_u: Array, grad_delta: Array,
    grad_rate: Array, grad_b: Array, grad_c: Array, grad_skip: Array, grad_separator_decay: Array,
) -> None:  # fmt: skip
    block_count = u.shape[3]
    line_count, line_length = (u.shape[2], u.shape[1]) if vertical else (u.shape[1], u.shape[2])
    # The forward pass stores only the start state of each line, so its other states are recomputed here.
    states = np.empty((line_length + 1, TILE_SIZE), np.float32)
    # The inner loops write to one array at constant offsets, so LLVM can prove that the writes do not alias.
    scratch = np.empty(_SCRATCH_SIZE, np.float32)
    for job in range(start, stop):
        batch_index, block = job // block_count, job % block_count
        scratch[:] = 0
        scratch[_RATE : _RATE + TILE_SIZE] = decay_rate[block] * LOG2_E
        for line in range(line_count - 1, -1, -1):
            for k in range(TILE_SIZE):
                states[0, k] = start_states[job, line, k]
            for position in range(line_length):
                row, column = (position, line) if vertical else (line, position)
                cell_u, cell_delta = u[batch_index, row, column, block], delta[batch_index, row, column, block]
                previous_state, next_state = states[position], states[position + 1]
                for n in range(STATE_SIZE):
                    b_n = b[batch_index, row, column, n]
                    for d in range(BLOCK_SIZE):
                        k = n * BLOCK_SIZE + d
                        next_state[k] = (
                            exp2(cell_delta[d] * scratch[_RATE + k]) * previous_state[k]
                            + cell_delta[d] * cell_u[d] * b_n
                        )
            for k in range(TILE_SIZE):
                grad_separator_decay[job, k] += scratch[k] * states[line_length, k]
                scratch[k] *= separator_decay[block, k]
            for position in range(line_length - 1, -1, -1):
                row, column = (position, line) if vertical else (line, position)
                cell_u, cell_delta = u[batch_index, row, column, block], delta[batch_index, row, column, block]
                cell_grad_y, next_state = grad_y[batch_index, row, column, block], states[position + 1]
                for d in range(BLOCK_SIZE):
                    scratch[_DELTA + d] = cell_delta[d]
                    scratch[_DELTA_U + d] = cell_delta[d] * cell_u[d]
                    scratch[_GRAD_Y + d] = cell_grad_y[d]
                    scratch[_GRAD_DELTA_U + d], scratch[_GRAD_DELTA + d] = 0, 0
                for n in range(STATE_SIZE):
                    b_n, c_n = b[batch_index, row, column, n], c[batch_index, row, column, n]
                    sum_b, sum_c = np.float32(0), np.float32(0)
                    for d in range(BLOCK_SIZE):
                        k = n * BLOCK_SIZE + d
                        grad_state = scratch[k] + scratch[_GRAD_Y + d] * c_n
                        sum_c += scratch[_GRAD_Y + d] * next_state[k]
                        sum_b += grad_state * scratch[_DELTA_U + d]
                        grad_exponent = grad_state * (next_state[k] - scratch[_DELTA_U + d] * b_n)
                        scratch[k] = grad_state * exp2(scratch[_DELTA + d] * scratch[_RATE + k])
                        scratch[_GRAD_DELTA_U + d] += grad_state * b_n
                        scratch[_GRAD_DELTA + d] += grad_exponent * scratch[_RATE + k]
                        scratch[_GRAD_RATE + k] += grad_exponent * scratch[_DELTA + d]
                    grad_b[batch_index, block, row, column, n] = sum_b
                    grad_c[batch_index, block, row, column, n] = sum_c
                cell_grad_u = grad_u[batch_index, row, column, block]
                cell_grad_delta = grad_delta[batch_index, row, column, block]
                for d in range(BLOCK_SIZE):
                    cell_grad_u[d] = scratch[_GRAD_DELTA_U + d] * cell_delta[d] + cell_grad_y[d] * skip[block, d]
                for d in range(BLOCK_SIZE):
                    cell_grad_delta[d] = scratch[_GRAD_DELTA_U + d] * cell_u[d] + scratch[_GRAD_DELTA + d] / LOG2_E
                for d in range(BLOCK_SIZE):
                    grad_skip[job, d] += cell_grad_y[d] * cell_u[d]
        grad_rate[job] = scratch[_GRAD_RATE : _GRAD_RATE + TILE_SIZE]


def _split_channels(channels_last: Tensor) -> Array:
    """Reshape (..., channel) to (..., block, BLOCK_SIZE)."""
    return to_numpy(channels_last.unflatten(-1, (-1, BLOCK_SIZE)))


def _split_tiles(parameters: Tensor) -> Array:
    """Reshape (channel, state) to (block, TILE_SIZE), where k = n * BLOCK_SIZE + d."""
    return to_numpy(parameters.unflatten(0, (-1, BLOCK_SIZE)).mT.flatten(1))


class _NumbaScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, skip: Tensor,
        separator_decay: Tensor, vertical: bool,
    ) -> Tensor:  # fmt: skip
        if decay_rate.shape[1] != STATE_SIZE or u.shape[-1] % BLOCK_SIZE:
            raise ValueError(
                f"the CPU scan requires {STATE_SIZE} states and a multiple of {BLOCK_SIZE} channels, "
                f"got {decay_rate.shape[1]} states and {u.shape[-1]} channels"
            )
        inputs = (
            _split_channels(u), _split_channels(delta), _split_tiles(decay_rate), to_numpy(b), to_numpy(c),
            _split_channels(skip), _split_tiles(separator_decay), vertical,
        )  # fmt: skip
        job_count = len(u) * u.shape[-1] // BLOCK_SIZE
        y = torch.empty(u.shape, dtype=torch.float32)
        start_states = np.empty((job_count, u.shape[2 if vertical else 1], TILE_SIZE), np.float32)
        parallel_for(_scan_forward, job_count, *inputs, _split_channels(y), start_states)
        ctx.inputs = (*inputs, start_states)
        return y.to(u.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        batch_size, row_count, column_count, channels = grad_y.shape
        block_count = channels // BLOCK_SIZE
        grad_u, grad_delta = (torch.empty(grad_y.shape, dtype=torch.float32) for _ in range(2))
        grad_b, grad_c = torch.empty(2, batch_size, block_count, row_count, column_count, STATE_SIZE)
        grad_rate, grad_separator_decay = torch.zeros(2, batch_size * block_count, TILE_SIZE)
        grad_skip = torch.zeros(batch_size * block_count, BLOCK_SIZE)
        job_gradients = [grad.numpy() for grad in (grad_rate, grad_b, grad_c, grad_skip, grad_separator_decay)]
        cell_gradients = [_split_channels(grad) for grad in (grad_y, grad_u, grad_delta)]
        parallel_for(_scan_backward, batch_size * block_count, *ctx.inputs, *cell_gradients, *job_gradients)
        ctx.inputs = None

        def reduce_tiles(grad: Tensor) -> Tensor:
            return grad.view(batch_size, block_count, STATE_SIZE, BLOCK_SIZE).sum(0).mT.flatten(0, 1)

        grad_skip = grad_skip.view(batch_size, channels).sum(0)
        return (
            grad_u,
            grad_delta,
            reduce_tiles(grad_rate),
            grad_b.sum(1),
            grad_c.sum(1),
            grad_skip,
            reduce_tiles(grad_separator_decay),
            None,
        )


def run_numba_scan(
    u: Tensor, delta: Tensor, decay_rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, separator_delta: Tensor,
    vertical: bool,
) -> Tensor:  # fmt: skip
    """Compute `run_selective_scan` on the CPU."""
    separator_decay = torch.exp(separator_delta[:, None] * decay_rate)
    return _NumbaScan.apply(u, delta, decay_rate, b, c, skip, separator_decay, vertical)
