"""Nearest neighbors and their softmax probabilities, computed in tiles without storing the full score matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wamcli.devices import uses_cuda_fast_path
from wamcli.kernels import int8
from wamcli.kernels.jit import LOG2_E, exp2, fmax, jit_kernel, to_numpy
from wamcli.kernels.linear import apply_linear
from wamcli.kernels.precision import Precision
from wamcli.kernels.threads import parallel_for

SCORES_PER_TILE = 1 << 21  # 8 MB in float32, which fits in the CPU cache.
MIN_TILE_ROWS = 64
Array = np.ndarray


@dataclass(frozen=True)
class NearestNeighbors:
    """For n query descriptors, the highest-scoring descriptor of the other image."""

    index: Tensor  # (n,); the lowest index in a tie
    probability: Tensor  # (n,); the softmax of the query's scores at `index`


@jit_kernel
def _reduce_tile(
    start: int, stop: int, scores: Array, first_row: int, row_index: Array, row_sum: Array, maxima: Array,
    indices: Array, sums: Array,
) -> None:  # fmt: skip
    """Reduce the tile `scores`, which starts at `first_row` of the score matrix, along both axes.

    Writes the argmax and softmax denominator of its rows to `row_index` and `row_sum`, and updates the online softmax
    of the columns in `maxima`, `indices` and `sums`, which are (chunk, column) with one chunk of rows per thread.
    """
    row_count, column_count = scores.shape
    for chunk in range(start, stop):
        column_max, column_index, column_sum = maxima[chunk], indices[chunk], sums[chunk]
        for row in range(row_count * chunk // len(maxima), row_count * (chunk + 1) // len(maxima)):
            row_scores, global_row = scores[row], np.int32(first_row + row)
            row_max, total, best_column = np.float32(-3e38), np.float32(0), np.int32(column_count - 1)
            for column in range(column_count):
                row_max = fmax(row_max, row_scores[column])
            for column in range(column_count):
                total += exp2((row_scores[column] - row_max) * LOG2_E)
                best_column = min(best_column, np.int32(column_count if row_scores[column] < row_max else column))
            row_index[global_row], row_sum[global_row] = best_column, total
            for column in range(column_count):
                score, old_max, old_sum = row_scores[column], column_max[column], column_sum[column]
                ratio = exp2(-abs(score - old_max) * LOG2_E)
                is_new_max = score > old_max
                column_sum[column] = old_sum * ratio + np.float32(1) if is_new_max else old_sum + ratio
                column_max[column] = fmax(score, old_max)
                # Rows ascend, so max() selects the new index. A conditional compiles to a masked store, slow on AMD.
                column_index[column] = max(column_index[column], global_row if is_new_max else np.int32(0))


def _make_score_function(
    descriptors0: Tensor, descriptors1: Tensor, precision: Precision, typical_score: float
) -> Callable[[slice], Tensor]:
    """Return a function that computes the scores of a slice of `descriptors0`, up to a constant offset."""
    if precision == "int8" and int8.should_quantize(descriptors0, descriptors1):
        return int8.QuantizedLinear(int8.QuantizedTensor.quantize(descriptors0), descriptors1).__getitem__
    if precision == "bfloat16":
        queries = descriptors0.bfloat16()
        keys = descriptors1.bfloat16()
        bias = torch.full([len(descriptors1)], -typical_score).bfloat16()
    else:
        queries, keys, bias = descriptors0.float(), descriptors1.float(), None
    return lambda rows: apply_linear(queries[rows], keys, bias).float()


def _find_neighbors_cpu(
    descriptors0: Tensor, descriptors1: Tensor, compute_scores: Callable[[slice], Tensor]
) -> tuple[NearestNeighbors, NearestNeighbors]:
    chunk_count, tile_rows = torch.get_num_threads(), max(MIN_TILE_ROWS, SCORES_PER_TILE // len(descriptors1))
    row_index, row_sum = np.empty(len(descriptors0), np.int64), np.empty(len(descriptors0), np.float32)
    maxima = np.full((chunk_count, len(descriptors1)), -1e30, np.float32)
    indices, sums = np.zeros(maxima.shape, np.int32), np.zeros(maxima.shape, np.float32)
    for start in range(0, len(descriptors0), tile_rows):
        scores = compute_scores(slice(start, start + tile_rows)).numpy()
        parallel_for(_reduce_tile, chunk_count, scores, start, row_index, row_sum, maxima, indices, sums)
    column_max = maxima.max(0)
    column_index = np.where(maxima == column_max, indices, len(descriptors0) - 1).min(0).astype(np.int64)
    column_sum = (sums * np.exp(maxima - column_max)).sum(0)
    return (
        NearestNeighbors(torch.from_numpy(row_index), torch.from_numpy(1 / row_sum)),
        NearestNeighbors(torch.from_numpy(column_index), torch.from_numpy(1 / column_sum)),
    )


@jit_kernel
def _compute_selected_dot_products(
    start: int, stop: int, descriptors0: Array, descriptors1: Array, selected_indices: Array, scores: Array
) -> None:
    for row in range(start, stop):
        for k in range(selected_indices.shape[1]):
            query, key, total = descriptors0[row], descriptors1[selected_indices[row, k]], np.float32(0)
            for channel in range(len(query)):
                total += query[channel] * key[channel]
            scores[row, k] = total


def compute_selected_scores(descriptors0: Tensor, descriptors1: Tensor, selected_indices: Array) -> Array:
    """Return the (n, k) dot products of `descriptors0[i]` with `descriptors1[selected_indices[i, j]]`."""
    if descriptors0.device.type != "cpu":
        keys = descriptors1[torch.from_numpy(selected_indices).to(descriptors0.device)]
        return (descriptors0[:, None] * keys).sum(2).cpu().numpy()
    scores = np.empty(selected_indices.shape, np.float32)
    inputs = to_numpy(descriptors0), to_numpy(descriptors1), np.ascontiguousarray(selected_indices)
    parallel_for(_compute_selected_dot_products, len(selected_indices), *inputs, scores)
    return scores


def find_neighbors_torch(descriptors0: Tensor, descriptors1: Tensor) -> NearestNeighbors:
    """Find the neighbors of `descriptors0` in plain torch on any device. This is the reference for the kernels."""
    tiles = descriptors0.split(max(MIN_TILE_ROWS, 16 * SCORES_PER_TILE // len(descriptors1)))
    values, indices = zip(*[(tile @ descriptors1.T).softmax(1).max(1) for tile in tiles], strict=True)
    return NearestNeighbors(torch.cat(indices), torch.cat(values))


@torch.no_grad()
def find_nearest_neighbors(
    descriptors0: Tensor, descriptors1: Tensor, precision: Precision = "float32", typical_score: float = 0
) -> tuple[NearestNeighbors, NearestNeighbors]:
    """Return the neighbors of `descriptors0` (n, channel) in `descriptors1` (m, channel), and vice versa.

    Scores are dot products, and n and m must be positive. `precision` applies only on the CPU. In bfloat16, the
    rounding error is smallest for scores near `typical_score`.
    """
    with torch.autocast(descriptors0.device.type, enabled=False):
        if descriptors0.device.type == "cpu":
            return _find_neighbors_cpu(
                descriptors0, descriptors1, _make_score_function(descriptors0, descriptors1, precision, typical_score)
            )
        descriptors0, descriptors1 = descriptors0.float().contiguous(), descriptors1.float().contiguous()
        if uses_cuda_fast_path(descriptors0.device):
            from wamcli.kernels.similarity_triton import find_neighbors_triton

            return (
                NearestNeighbors(*find_neighbors_triton(descriptors0, descriptors1)),
                NearestNeighbors(*find_neighbors_triton(descriptors1, descriptors0)),
            )
        return find_neighbors_torch(descriptors0, descriptors1), find_neighbors_torch(descriptors1, descriptors0)
