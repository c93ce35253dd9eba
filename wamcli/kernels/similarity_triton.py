"""Nearest-neighbor search on CUDA in one fused kernel, which keeps the scores in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 64


@triton.jit
def _find_neighbors_kernel(
    descriptors0: tl.tensor, descriptors1: tl.tensor, index: tl.tensor, probability: tl.tensor,
    row_count: tl.int32, column_count: tl.int32, channels: tl.constexpr, tile_size: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0) * tile_size + tl.arange(0, tile_size), tl.arange(0, channels)
    queries = tl.load(
        descriptors0 + row[:, None] * channels + channel[None, :], mask=row[:, None] < row_count, other=0.0
    )
    row_max, row_sum = tl.full((tile_size,), -1e30, tl.float32), tl.zeros((tile_size,), tl.float32)
    best_column = tl.zeros((tile_size,), tl.int32)
    for start in range(0, column_count, tile_size):
        column = start + tl.arange(0, tile_size)
        keys = tl.load(
            descriptors1 + column[None, :] * channels + channel[:, None], mask=column[None, :] < column_count, other=0.0
        )
        scores = tl.where(column[None, :] < column_count, tl.dot(queries, keys), -1e30)
        tile_max, tile_argmax = tl.max(scores, 1, return_indices=True, return_indices_tie_break_left=True)
        best_column = tl.where(tile_max > row_max, start + tile_argmax, best_column)
        new_max = tl.maximum(row_max, tile_max)
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max[:, None]), 1)
        row_max = new_max
    tl.store(index + row, best_column, mask=row < row_count)
    tl.store(probability + row, 1 / row_sum, mask=row < row_count)


def find_neighbors_triton(descriptors0: Tensor, descriptors1: Tensor) -> tuple[Tensor, Tensor]:
    """Return the neighbor index and softmax probability for `descriptors0`, computed from float16 descriptors."""
    index = descriptors0.new_empty(len(descriptors0), dtype=torch.int32)
    probability = descriptors0.new_empty(len(descriptors0))
    _find_neighbors_kernel[(triton.cdiv(len(descriptors0), TILE_SIZE),)](
        descriptors0.half(),
        descriptors1.half(),
        index,
        probability,
        len(descriptors0),
        len(descriptors1),
        descriptors0.shape[1],
        TILE_SIZE,
    )
    return index.long(), probability
