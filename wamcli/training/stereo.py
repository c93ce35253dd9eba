"""Dense depth of a posed image, by PatchMatch stereo against its neighbor views.

Tracks cover only regions that are easy to match. Dense depth also labels slanted walls, relief and small objects,
for any pair of views. A plane is an inverse depth and its two derivatives per pixel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from wamcli.geometry import make_pixel_grid
from wamcli.kernels.jit import jit_kernel
from wamcli.matching.lucas_kanade import sample_patch
from wamcli.matching.packed_pyramid import GrayPyramid
from wamcli.training.depth_views import DEPTH_STRIDE, RadialCamera

STEREO_VERSION = 2  # part of the cache key of depth maps; increment it whenever the computed depth changes

# Compile-time constants of the kernels.
PATCH_RADIUS, PATCH_ROWS, PATCH_COLUMNS = 3, 7, 8  # samples
PATCH_AREA = PATCH_ROWS * PATCH_COLUMNS
SAMPLE_SPACING = 2.0  # pixels
SWEEP_COUNT = 3
MIN_CONTRAST = 0.05  # standard deviation of a template
MIN_SCORE = 0.55  # weighted normalized cross-correlation (NCC)
Array = np.ndarray


@dataclass(frozen=True, kw_only=True)
class StereoOptions:
    neighbor_view_count: int = 4
    min_shared_points: int = 15  # 3D points that two views must observe to count as covisible
    # In radians. Smaller angles give imprecise depth, and larger ones low correlation.
    target_triangulation_angle: float = np.radians(10)
    min_coplanar_neighbors: int = 4  # of the 8 neighbors of a depth sample


STEREO_OPTIONS = StereoOptions()


@jit_kernel
def _standardize_patch(patch: Array) -> np.float32:
    """Normalize `patch` in place to zero mean and unit variance, and return its original standard deviation."""
    total, square_sum = np.float32(0), np.float32(0)
    for k in range(PATCH_AREA):
        total += patch[k]
    for k in range(PATCH_AREA):
        patch[k] -= total / np.float32(PATCH_AREA)
        square_sum += patch[k] * patch[k]
    contrast = np.sqrt(square_sum / np.float32(PATCH_AREA)) + np.float32(1e-3)
    for k in range(PATCH_AREA):
        patch[k] /= contrast
    return contrast


@jit_kernel
def _project_patch(camera: Array, ray: Array, plane: Array, center: Array, axes: Array) -> bool:
    """Write the `center` and `axes` of a patch on `plane` in a neighbor view. False if behind it or too oblique."""
    depth = camera[2, 0] * ray[0] + camera[2, 1] * ray[1] + camera[2, 2] + camera[2, 3] * plane[0]
    focal_length, squared_norm = camera[3, 0], 0.0
    for i in range(2):
        center[i] = (camera[i, 0] * ray[0] + camera[i, 1] * ray[1] + camera[i, 2] + camera[i, 3] * plane[0]) / depth
        for j in range(2):
            slope = camera[i, j] - center[i] * camera[2, j] + (camera[i, 3] - center[i] * camera[2, 3]) * plane[1 + j]
            axes[i, j] = SAMPLE_SPACING * focal_length * slope / depth
            squared_norm += axes[i, j] ** 2
    distortion = 1 + camera[3, 3] * (center[0] ** 2 + center[1] ** 2)
    for i in range(2):
        center[i] = focal_length * center[i] * distortion + camera[3, 1 + i]
    return depth > 0 and distortion > 0.7 and squared_norm < 3.3 * (axes[0, 0] * axes[1, 1] - axes[0, 1] * axes[1, 0])


@jit_kernel
def _score_plane(
    pixels: Array, levels: Array, cameras: Array, ray: Array, plane: Array, template: Array, buffers: tuple[Array, ...]
) -> float:
    """Return the weighted NCC of `template` with the two best neighbor patches that `plane` induces."""
    center, axes, patch = buffers
    best, second_best = 0.0, 0.0
    for view_index in range(len(cameras)):
        view_levels = levels[view_index, : levels[view_index, -1, 0]]
        if not _project_patch(cameras[view_index], ray, plane, center, axes):
            continue
        if not (0 < center[0] < view_levels[0, 1] and 0 < center[1] < view_levels[0, 2]):
            continue
        sample_patch(pixels, view_levels, center, axes, PATCH_RADIUS, PATCH_ROWS, PATCH_COLUMNS, patch)
        _standardize_patch(patch)
        product = np.float32(0)
        for k in range(PATCH_AREA):
            product += patch[k] * template[k]
        correlation = float(product) / PATCH_AREA
        best, second_best = max(best, correlation), max(second_best, min(best, correlation))
    # Many points are occluded in all neighbors but one, so a single high correlation can exceed MIN_SCORE.
    return 0.7 * best + 0.3 * second_best


@jit_kernel
def _run_patch_match(
    pixels: Array, levels: Array, neighbor_pixels: Array, neighbor_levels: Array, cameras: Array, rays: Array,
    seeds: Array, inverse_depth_step: float, planes: Array, scores: Array,
) -> None:  # fmt: skip
    """Update `planes` and `scores` in place. `inverse_depth_step` corresponds to one pixel of disparity."""
    np.random.seed(0)
    template, patch = np.empty(PATCH_AREA, np.float32), np.empty(PATCH_AREA, np.float32)
    center, axes, plane = np.empty(2), np.empty((2, 2)), np.empty(3)
    buffers = center, axes, patch
    row_count, column_count = scores.shape
    for sweep in range(SWEEP_COUNT):
        direction = 1 - 2 * (sweep % 2)
        for row in range(row_count) if direction > 0 else range(row_count - 1, -1, -1):
            for column in range(column_count) if direction > 0 else range(column_count - 1, -1, -1):
                center[0], center[1] = DEPTH_STRIDE * column, DEPTH_STRIDE * row
                axes[0, 0], axes[0, 1], axes[1, 0], axes[1, 1] = SAMPLE_SPACING, 0, 0, SAMPLE_SPACING
                sample_patch(pixels, levels, center, axes, PATCH_RADIUS, PATCH_ROWS, PATCH_COLUMNS, template)
                if _standardize_patch(template) < MIN_CONTRAST:
                    continue
                for attempt in range(min(sweep, 1), 6):
                    plane[:] = planes[row, column]
                    cost = 1 - max(scores[row, column], 0)
                    if attempt in (1, 2):  # spatial propagation from the previous column or row
                        dy, dx = direction * (attempt - 1), direction * (2 - attempt)
                        if not (0 <= row - dy < row_count and 0 <= column - dx < column_count):
                            continue
                        plane[:] = planes[row - dy, column - dx]
                        plane[0] += DEPTH_STRIDE * (dx * plane[1] + dy * plane[2])
                    elif attempt == 3 and scores[row, column] < MIN_SCORE:  # random restart
                        plane[0], plane[1], plane[2] = seeds[np.random.randint(len(seeds))], 0, 0
                    elif attempt > 2:  # random refinement of the depth, the derivatives, or both
                        plane[0] += inverse_depth_step * (0.3 + 5 * cost) * (np.random.random() - 0.5) * (attempt != 4)
                        for j in range(1, 3):
                            plane[j] += inverse_depth_step * (0.1 + cost) * (np.random.random() - 0.5) * (attempt != 5)
                    ray = rays[row, column]
                    score = _score_plane(neighbor_pixels, neighbor_levels, cameras, ray, plane, template, buffers)
                    if score > scores[row, column] and plane[0] > 0:
                        scores[row, column] = score
                        planes[row, column] = plane


def _pack_relative_camera(reference: RadialCamera, neighbor: RadialCamera) -> Array:
    """Return (4, 4): three rows that map (x, y, 1, inverse depth), in pixels, into `neighbor`; then its intrinsics."""
    relative_pose = neighbor.cam_from_world @ np.linalg.inv(np.r_[reference.cam_from_world, [[0, 0, 0, 1]]])
    return np.r_[
        relative_pose / [reference.focal_length, reference.focal_length, 1, 1],
        [[neighbor.focal_length, *neighbor.principal_point, neighbor.radial_distortion]],
    ]


def _concatenate_pyramids(pyramids: Sequence[GrayPyramid]) -> tuple[Array, Array]:
    """Return all pixels, and a level table per pyramid whose last row holds its level count."""
    tables = np.zeros((len(pyramids), 1 + max(len(pyramid.table) for pyramid in pyramids), 3), np.int64)
    offset = 0
    for table, pyramid in zip(tables, pyramids, strict=True):
        table[: len(pyramid.table)], table[-1] = pyramid.table + np.array([offset, 0, 0]), len(pyramid.table)
        offset += len(pyramid.pixels)
    return np.concatenate([pyramid.pixels for pyramid in pyramids]), tables


def _count_coplanar_neighbors(planes: Array, is_valid: Array, tolerance: float) -> Array:
    """Count the valid 8-neighbors of each sample whose inverse depth is within `tolerance` of its plane."""
    (row_count, column_count), counts = is_valid.shape, -is_valid.astype(int)
    padded = np.pad(np.where(is_valid, planes[..., 0], np.nan), 1, constant_values=np.nan)
    for dy, dx in np.ndindex(3, 3):
        expected = planes @ [1, DEPTH_STRIDE * (dx - 1), DEPTH_STRIDE * (dy - 1)]
        counts += abs(padded[dy : dy + row_count, dx : dx + column_count] - expected) < tolerance
    return counts


def estimate_inverse_depth(views: Sequence[tuple[GrayPyramid, RadialCamera]], points: Array) -> Array:
    """Return the inverse depth of `views[0]` at every `DEPTH_STRIDE`-th pixel; NaN if unreliable.

    `points` (n, 3) are world points that this view observes. They initialize the planes.
    """
    (pyramid, camera), *neighbors = views
    neighbor_pyramids, neighbor_cameras = zip(*neighbors, strict=True)
    pixels, depths = camera.project(points)
    is_projected = np.isfinite(pixels[:, 0])
    grid, seeds = make_pixel_grid(pyramid.size, DEPTH_STRIDE), 1 / depths[is_projected]
    rays = camera.focal_length * camera.compute_rays(grid)[..., :2]
    planes, scores = np.zeros((*grid.shape[:2], 3)), np.zeros(grid.shape[:2])
    planes[..., 0] = seeds[KDTree(pixels[is_projected]).query(grid)[1]]
    baseline = np.median([np.linalg.norm(neighbor.position - camera.position) for neighbor in neighbor_cameras])
    inverse_depth_step = 1 / (camera.focal_length * baseline)
    cameras = np.array([_pack_relative_camera(camera, neighbor) for neighbor in neighbor_cameras])
    packed = _concatenate_pyramids(neighbor_pyramids)
    _run_patch_match(pyramid.pixels, pyramid.table, *packed, cameras, rays, seeds, inverse_depth_step, planes, scores)
    coplanar_counts = _count_coplanar_neighbors(planes, scores > MIN_SCORE, inverse_depth_step)
    return np.where(coplanar_counts >= STEREO_OPTIONS.min_coplanar_neighbors, planes[..., 0], np.nan).astype(np.float32)
