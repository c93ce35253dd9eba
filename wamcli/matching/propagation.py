"""Match propagation, which resolves repeated structure: each seed grows into a region, and the strongest one wins.

A match that is one window off looks as good as a correct one, but its region ends where the pattern does.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from wamcli.geometry import get_size, make_resize_transform, transform_points
from wamcli.kernels.jit import jit_kernel
from wamcli.matching.alignment import align_points, compute_default_spacing, score_by_support, select_valid
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.propagation_kernel import grow_region
from wamcli.matching.stage_options import LocalAffineOptions, PropagationOptions

_CORNER_BORDER = 3  # px of the pyramid level


@jit_kernel
def _search_sorted_points(queries: np.ndarray, points: np.ndarray, radius: float) -> np.ndarray:
    indices, ys = np.full(len(queries), -1), points[:, 1].copy()
    for i in range(len(queries)):
        min_squared_distance, x, y = radius * radius, queries[i, 0], queries[i, 1]
        for j in range(np.searchsorted(ys, y - radius), np.searchsorted(ys, y + radius)):
            squared_distance = (x - points[j, 0]) ** 2 + (y - ys[j]) ** 2
            if squared_distance < min_squared_distance:
                min_squared_distance, indices[i] = squared_distance, j
    return indices


def _find_nearest(queries: np.ndarray, points: np.ndarray, radius: float) -> np.ndarray:
    """Return for each query the index of the nearest of `points`, or -1 if none is within `radius`."""
    order = np.argsort(points[:, 1], kind="stable")
    return np.r_[order, -1][_search_sorted_points(np.ascontiguousarray(queries), points[order], radius)]


@dataclass(frozen=True)
class _Region:
    matches: Correspondences  # with the patch correlation as their confidence
    sample_spacing: float  # px of image 0
    options: PropagationOptions

    @cached_property
    def scale(self) -> float:
        return float(np.median(self.matches.scales))

    @property
    def score(self) -> float:
        return float((self.matches.confidence - self.options.chance_correlation).sum())

    def predicts(self, others: Correspondences) -> np.ndarray:
        """Return whether each of `others` agrees with the nearest match of the region."""
        options = self.options
        indices = _find_nearest(others.points0, self.matches.points0, options.prediction_radius * self.sample_spacing)
        nearest = self.matches[indices]
        offsets = others.points0 - nearest.points0
        residuals = others.points1 - nearest.points1 - np.einsum("nij,nj->ni", nearest.local_affines, offsets)
        drift = options.max_drift_ratio * np.linalg.norm(offsets, axis=1)
        tolerance = options.prediction_tolerance * self.sample_spacing + drift
        return (indices >= 0) & (np.linalg.norm(residuals, axis=1) < tolerance * nearest.scales)

    def covers(self, others: Correspondences) -> np.ndarray:
        """Return whether either point of each of `others` lies in the region."""
        radius = self.options.coverage_radius * self.sample_spacing
        covers_first = _find_nearest(others.points0, self.matches.points0, radius) >= 0
        return covers_first | (_find_nearest(others.points1, self.matches.points1, radius * self.scale) >= 0)


@dataclass(frozen=True)
class _CornerGrid:
    points: np.ndarray  # (rows, columns, 2): the strongest corner of each cell
    is_candidate: np.ndarray  # (rows, columns)
    cell_side: float  # px
    sample_spacing: float  # px


def _detect_corners(image: ImagePyramid, options: PropagationOptions) -> _CornerGrid:
    spacing = compute_default_spacing([image])
    response = image.gray.get_corner_response(spacing)
    image_from_level = make_resize_transform(get_size(response), image.size)
    side = round(options.cell_side * spacing / image_from_level[0, 0])
    peaks, interior = np.zeros_like(response), np.s_[_CORNER_BORDER:-_CORNER_BORDER, _CORNER_BORDER:-_CORNER_BORDER]
    peaks[interior] = (response * (response >= cv2.dilate(response, np.ones((3, 3)))))[interior]
    rows, columns = len(peaks) // side, peaks.shape[1] // side
    cells = peaks[: rows * side, : columns * side].reshape(rows, side, columns, side).swapaxes(1, 2)
    offset_y, offset_x = np.divmod(cells.reshape(rows, columns, -1).argmax(2), side)
    x, y = side * np.arange(columns) + offset_x, side * np.arange(rows)[:, None] + offset_y
    points = transform_points(image_from_level, np.stack([x, y], -1))
    is_candidate = (peaks[y, x] > options.min_corner_response) & image.is_valid(points)
    return _CornerGrid(points, is_candidate, side * image_from_level[0, 0], spacing)


def _grow_from_seed(
    images: ImagePair, grids: Sequence[_CornerGrid], seed: Correspondences, options: PropagationOptions
) -> tuple[_Region, int]:
    """Use the corners of the lower-resolution image, as the other can be sampled at any scale. Count the patches."""
    source = int(seed.scales[0] * grids[0].sample_spacing < options.max_source_scale * grids[1].sample_spacing)
    seed, grid = seed.swap() if source else seed, grids[source]
    pyramids = [(image.bandpass.pixels, image.bandpass.table) for image in (images[source], images[1 - source])]
    seed_row = np.r_[seed.points0[0], seed.points1[0], seed.local_affines.ravel(), 0]
    rows, patch_count = grow_region(
        seed_row, *pyramids, grid.points, grid.is_candidate, grid.cell_side, grid.sample_spacing, options.growth
    )
    matches = Correspondences(rows[:, :2], rows[:, 2:4], rows[:, 8], rows[:, 4:8].reshape(-1, 2, 2))
    if source and len(matches):
        return _Region(matches.swap(), grid.sample_spacing * float(np.median(matches.scales)), options), patch_count
    return _Region(matches, grid.sample_spacing, options), patch_count


def _grow_regions(images: ImagePair, seeds: Correspondences, options: PropagationOptions) -> Iterator[_Region]:
    """Grow from the most confident seeds first, and skip those that an earlier region predicts."""
    seeds, grids = seeds.sort_by_confidence(), [_detect_corners(image, options) for image in images]
    patch_budget = options.max_patch_count
    while len(seeds) and patch_budget > 0:
        region, patch_count = _grow_from_seed(images, grids, seeds[:1], options)
        seeds, patch_budget = seeds[1:], patch_budget - patch_count - 1
        if len(region.matches) > 1:
            seeds = seeds[~region.predicts(seeds)]
        if len(region.matches) >= options.min_region_size:
            yield region


def has_region(images: ImagePair, seeds: Correspondences, min_size: int, options: PropagationOptions) -> bool:
    """Return whether any of `seeds` grows to `min_size` matches."""
    return any(len(region.matches) >= min_size for region in _grow_regions(images, seeds, options))


def _compare_with_regions(matches: Correspondences, regions: Iterable[_Region]) -> tuple[np.ndarray, np.ndarray]:
    """Return which `matches` the `regions` confirm, and which they contradict."""
    is_covered, is_confirmed = np.zeros((2, len(matches)), bool)
    for region in regions:
        indices = np.flatnonzero(region.covers(matches))
        if len(indices):
            is_covered[indices] = True
            is_confirmed[indices] |= region.predicts(matches[indices])
    return is_confirmed, is_covered & ~is_confirmed


def _select_regions(regions: Iterable[_Region], max_conflict_ratio: float) -> list[_Region]:
    """Select greedily by score, and remove from each region what the stronger ones cover."""
    selected: list[_Region] = []
    for region in sorted(regions, key=lambda region: -region.score):
        is_confirmed, is_conflicting = _compare_with_regions(region.matches, selected)
        if is_conflicting.mean() <= max_conflict_ratio and (is_new := ~is_confirmed & ~is_conflicting).any():
            selected.append(replace(region, matches=region.matches[is_new]))
    return selected


def propagate_matches(
    images: ImagePair,
    matches: Correspondences,
    seeds: Correspondences,
    options: PropagationOptions,
    support_options: LocalAffineOptions,
) -> Correspondences:
    """Return `matches` without those that the selected regions contradict, then the regions' matches in the gaps."""
    regions = _select_regions(_grow_regions(images, seeds, options), options.max_conflict_ratio)
    kept = matches[~_compare_with_regions(matches, regions)[1]]
    parts, pyramids = [kept], (images[0].bandpass, images[1].bandpass)
    for region in regions:
        added = score_by_support(region.matches, region.sample_spacing, support_options)
        added = added[_find_nearest(added.points0, kept.points0, options.min_spacing * region.sample_spacing) < 0]
        spacing = max(1.0, region.sample_spacing * min(1, region.scale))
        parts.append(align_points(pyramids, added, spacing, options.final_alignment)[0])
    return select_valid(Correspondences.concatenate(parts), images)
