"""Local affine filtering: a match is kept if its neighbors agree with it on one affine transform."""

from dataclasses import replace

import numpy as np

from wamcli.kernels.jit import jit_kernel
from wamcli.kernels.threads import parallel_for
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.stage_options import AffineBounds, LocalAffineOptions

Array = np.ndarray


@jit_kernel
def solve_affine(sums: tuple[float, ...]) -> tuple[float, ...]:
    """Return the least-squares affine from (x, y) to (u, v), by rows and then its translation, from their moments."""
    n, sx, sy, su, sv, xx, xy, yy, xu, yu, xv, yv = sums
    xx, xy, yy = xx - sx * sx / n, xy - sx * sy / n, yy - sy * sy / n
    xu, yu, xv, yv = xu - sx * su / n, yu - sy * su / n, xv - sx * sv / n, yv - sy * sv / n
    determinant = xx * yy - xy * xy
    a, b = (xu * yy - yu * xy) / determinant, (yu * xx - xu * xy) / determinant
    c, d = (xv * yy - yv * xy) / determinant, (yv * xx - xv * xy) / determinant
    return a, b, c, d, (su - a * sx - b * sy) / n, (sv - c * sx - d * sy) / n


@jit_kernel
def is_plausible_affine(a: float, b: float, c: float, d: float, bounds: AffineBounds) -> bool:
    determinant = a * d - b * c
    is_in_range = bounds.min_determinant < determinant < bounds.max_determinant
    return is_in_range and a * a + b * b + c * c + d * d < bounds.max_anisotropy * determinant


@jit_kernel
def _fit_affines(
    start: int, stop: int, points0: Array, points1: Array, options: LocalAffineOptions, affines: Array, support: Array
) -> None:
    """`points0` is sorted by y. Each affine is refitted around its match, with a decreasing tolerance."""
    radius, tolerance = options.radius, options.fit_tolerance
    offsets, ys = np.empty((len(points0), 4)), points0[:, 1].copy()
    for i in range(start, stop):
        count = 0
        for j in range(np.searchsorted(ys, ys[i] - radius), np.searchsorted(ys, ys[i] + radius)):
            x, y = points0[j, 0] - points0[i, 0], ys[j] - ys[i]
            if 0 < x * x + y * y <= radius * radius:
                offsets[count, 0], offsets[count, 1] = x, y
                offsets[count, 2], offsets[count, 3] = points1[j, 0] - points1[i, 0], points1[j, 1] - points1[i, 1]
                count += 1
        a, b, c, d, shift_u, shift_v, inlier_count = 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0
        for slope in (0.9, 0.4, 0.15, 0.03):
            # The sums start from the match itself, with a weak prior toward the identity for collinear neighbors.
            n, sx, sy, su, sv = 1.0, 0.0, 0.0, 0.0, 0.0
            xx, xy, yy, xu, yu, xv, yv = 60.0, 0.0, 60.0, 60.0, 0.0, 0.0, 60.0
            for k in range(count):
                x, y, u, v = offsets[k, 0], offsets[k, 1], offsets[k, 2], offsets[k, 3]
                squared_residual = (a * x + b * y + shift_u - u) ** 2 + (c * x + d * y + shift_v - v) ** 2
                if squared_residual < tolerance**2 + slope**2 * (x * x + y * y):
                    n, sx, sy, su, sv = n + 1, sx + x, sy + y, su + u, sv + v
                    xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
                    xu, yu, xv, yv = xu + x * u, yu + y * u, xv + x * v, yv + y * v
            inlier_count = int(n) - 1
            a, b, c, d, shift_u, shift_v = solve_affine((n, sx, sy, su, sv, xx, xy, yy, xu, yu, xv, yv))
        affines[i, 0, 0], affines[i, 0, 1], affines[i, 1, 0], affines[i, 1, 1] = a, b, c, d
        is_plausible = is_plausible_affine(a, b, c, d, options.bounds)
        support[i] = inlier_count if is_plausible and shift_u**2 + shift_v**2 < tolerance**2 else 0


def fit_local_affines(matches: Correspondences, options: LocalAffineOptions) -> tuple[Correspondences, np.ndarray]:
    """Return `matches`, which are in input px, with their local affines; and the (n,) counts of agreeing neighbors."""
    order = np.argsort(matches.points0[:, 1], kind="stable")
    affines, support = np.empty((len(order), 2, 2)), np.empty(len(order), np.int64)
    points0, points1 = matches.points0[order].astype(float), matches.points1[order].astype(float)
    parallel_for(_fit_affines, len(order), points0, points1, options, affines, support)
    inverse_order = np.argsort(order)
    return replace(matches, local_affines=affines[inverse_order]), support[inverse_order]


@jit_kernel
def _count_neighbors(
    start: int, stop: int, points0: Array, points1: Array, inverses: Array, options: LocalAffineOptions, support: Array
) -> None:
    """`points0` is sorted by y, and `inverses` are the local affines from image 1 to image 0."""
    radius, ys = options.radius, points0[:, 1].copy()
    for i in range(start, stop):
        support[i] = 0
        for j in range(np.searchsorted(ys, ys[i] - radius), np.searchsorted(ys, ys[i] + radius)):
            x, y = points0[j, 0] - points0[i, 0], ys[j] - ys[i]
            u, v = points1[j, 0] - points1[i, 0], points1[j, 1] - points1[i, 1]
            residual_x = inverses[i, 0, 0] * u + inverses[i, 0, 1] * v - x
            residual_y = inverses[i, 1, 0] * u + inverses[i, 1, 1] * v - y
            is_neighbor = 0 < x * x + y * y <= radius * radius
            support[i] += is_neighbor and residual_x**2 + residual_y**2 < options.support_tolerance**2


def count_support(matches: Correspondences, sample_spacing: float, options: LocalAffineOptions) -> np.ndarray:
    """Count the neighbors that each match's local affine predicts. `sample_spacing` is image 0's px per input px."""
    order, support = np.argsort(matches.points0[:, 1], kind="stable"), np.empty(len(matches), np.int64)
    ordered = matches[order]
    points0, points1 = ordered.points0 / sample_spacing, ordered.points1 / sample_spacing
    inverses = np.ascontiguousarray(ordered.swap().local_affines)
    parallel_for(_count_neighbors, len(order), points0, points1, inverses, options, support)
    return support[np.argsort(order)]
