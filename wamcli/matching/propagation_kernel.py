"""The kernel of match propagation: best-first growth of one region, from corner to corner, by patch alignment.

A match is a row of 9 values: x0, y0, x1, y1, its local affine by rows, and its correlation.
"""

import heapq

import numpy as np

from wamcli.kernels.jit import jit_kernel
from wamcli.matching.local_affine import is_plausible_affine, solve_affine
from wamcli.matching.lucas_kanade import align_patches, compute_standard_error
from wamcli.matching.stage_options import RegionGrowthOptions

Array = np.ndarray
PyramidArrays = tuple[Array, Array]  # the pixels and the table of a `BandpassPyramid`


@jit_kernel
def _predict_match(
    match: Array, parent: Array, matches: Array, indices: Array, cell_side: float, spacing: float
) -> None:
    """Complete `match` from its first point by the `parent`'s affine, corrected by the nearby `matches[indices]`."""
    a, b, c, d = parent[4], parent[5], parent[6], parent[7]
    dx, dy = match[0] - parent[0], match[1] - parent[1]
    u0, v0, area = parent[2] + a * dx + b * dy, parent[3] + c * dx + d * dy, abs(a * d - b * c)
    n, sx, sy, su, sv = 1e-6, 0.0, 0.0, 0.0, 0.0
    # The initial moments are a prior toward no correction.
    xx, xy, yy, xu, yu, xv, yv = 1.2 * cell_side**2, 0.0, 1.2 * cell_side**2, 0.0, 0.0, 0.0, 0.0
    for k in indices.flat:
        if k >= 0:
            x, y = matches[k, 0] - match[0], matches[k, 1] - match[1]
            u, v = matches[k, 2] - u0 - a * x - b * y, matches[k, 3] - v0 - c * x - d * y
            r2 = x * x + y * y
            w = 1 / (1 + r2 / (4 * cell_side**2)) / (1 + (u * u + v * v) / (area * (9 * spacing**2 + 0.02 * r2)))
            n, sx, sy, su, sv = n + w, sx + w * x, sy + w * y, su + w * u, sv + w * v
            xx, xy, yy = xx + w * x * x, xy + w * x * y, yy + w * y * y
            xu, yu, xv, yv = xu + w * x * u, yu + w * y * u, xv + w * x * v, yv + w * y * v
    da, db, dc, dd, du, dv = solve_affine((n, sx, sy, su, sv, xx, xy, yy, xu, yu, xv, yv))
    match[2], match[3], match[4], match[5], match[6], match[7] = u0 + du, v0 + dv, a + da, b + db, c + dc, d + dd


@jit_kernel
def _align_match(
    match: Array, first: PyramidArrays, second: PyramidArrays, spacing: float, options: RegionGrowthOptions
) -> float:
    """Align `match` in place. Return how far it moved, in samples; infinity if it failed; NaN if it is on an edge."""
    a, b, c, d = match[4], match[5], match[6], match[7]
    area, width, height = a * d - b * c, second[1][0, 1], second[1][0, 2]
    if not (is_plausible_affine(a, b, c, d, options.bounds) and 3 < match[2] < width - 4 and 3 < match[3] < height - 4):
        return np.inf
    point0, point1, quality = np.array([[match[0], match[1]]]), np.array([[match[2], match[3]]]), np.empty((1, 4))
    axes0 = np.array([[[spacing, 0.0], [0.0, spacing]]])
    axes1 = np.array([[[a * spacing, b * spacing], [c * spacing, d * spacing]]])
    radius, max_elongation = options.search_radius, options.max_elongation
    align_patches(0, 1, *first, *second, point0, axes0, point1, axes1, radius, max_elongation, quality)
    correlation, max_variance, min_variance, contrast = quality[0, 0], quality[0, 1], quality[0, 2], quality[0, 3]
    if max_variance > max_elongation * min_variance:
        return np.nan
    is_similar = correlation > options.min_correlation and contrast > options.min_contrast
    if not (is_similar and compute_standard_error(correlation, max_variance) < options.max_standard_error):
        return np.inf
    u, v = point1[0, 0] - match[2], point1[0, 1] - match[3]
    match[2], match[3], match[8] = point1[0, 0], point1[0, 1], correlation
    for k in range(4):
        match[4 + k] = (match[4 + k] + axes1[0, k // 2, k % 2] / spacing) / 2
    return np.hypot(d * u - b * v, a * v - c * u) / area / spacing


@jit_kernel
def grow_region(
    seed: Array,
    first: PyramidArrays,
    second: PyramidArrays,
    corners: Array,
    is_candidate: Array,
    cell_side: float,
    spacing: float,
    options: RegionGrowthOptions,
) -> tuple[Array, int]:
    """Return the (n, 9) matches that grow from `seed`, in the order found, and the number of patches aligned.

    `corners` is (rows, columns, 2): one point of image 0 in each grid cell of `cell_side` px. Those that prove to be
    on edges are cleared in `is_candidate`. `spacing` is px between samples.
    """
    height, width = is_candidate.shape
    match_indices, attempts = np.full((height, width), -1, np.int32), np.zeros((height, width), np.int32)
    retry_counts = np.zeros((height, width), np.int32)  # the region size from which a cell may be tried again
    matches, count, patch_count = np.empty((height * width + 1, len(seed))), 0, 0
    row, column = min(int(seed[1] / cell_side), height - 1), min(int(seed[0] / cell_side), width - 1)
    queue = [
        (-2.0, r, c, -1)
        for r in range(max(row - 1, 0), min(row + 2, height))
        for c in range(max(column - 1, 0), min(column + 2, width))
    ]
    max_attempts, window, radius = options.max_attempts, options.prediction_radius, options.candidate_radius
    while queue:
        _, row, column, parent = heapq.heappop(queue)
        if not is_candidate[row, column] or attempts[row, column] >= max_attempts or count < retry_counts[row, column]:
            continue
        attempts[row, column] += 1
        retry_counts[row, column], patch_count = count + options.matches_between_attempts, patch_count + 1
        match = matches[count]
        match[0], match[1] = corners[row, column, 0], corners[row, column, 1]
        nearby = match_indices[max(row - window, 0) : row + window + 1, max(column - window, 0) : column + window + 1]
        _predict_match(match, seed if parent < 0 else matches[parent], matches, nearby, cell_side, spacing)
        residual = _align_match(match, first, second, spacing, options)
        is_candidate[row, column] = not np.isnan(residual)
        if residual < options.max_residual:
            match_indices[row, column], attempts[row, column] = count, max_attempts
            for r in range(max(row - radius, 0), min(row + radius + 1, height)):
                for c in range(max(column - radius, 0), min(column + radius + 1, width)):
                    if is_candidate[r, c] and attempts[r, c] < max_attempts:
                        distance = np.hypot(r - row, c - column)
                        cost = options.residual_cost * residual + options.distance_cost * distance - match[8]
                        heapq.heappush(queue, (cost, r, c, count))
            count += 1
    return matches[:count].copy(), patch_count
