"""Focal lengths and camera sharing from the matches, before mapping. Runs in the COLMAP subprocess."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.optimize import minimize_scalar

from wamcli.colmap.cameras import Camera, CameraAssignment, CameraOptions, get_lens_key
from wamcli.colmap.focal_prior import has_focal_length_tag
from wamcli.colmap.relative_pose import (
    PairPoints,
    compute_epipolar_residuals,
    estimate_relative_pose,
    make_ransac_options,
    select_spread_pairs,
    unproject_pair,
)


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions:
    """A cost is the root mean square of a pair's truncated epipolar residuals, in units."""

    max_pair_count: int = 10  # for each group of images
    strongest_pair_ratio: float = 0.67  # They are spread over these, as wide baselines constrain the focal length.
    threshold: float = 1.5  # units, of RANSAC and of the truncation
    # Focal lengths, as ratios of the long side:
    perspective_candidates: tuple[float, ...] = (0.4, 0.55, 0.75, 1.0, 1.35, 1.9, 2.8)
    fisheye_candidates: tuple[float, ...] = (0.24, 0.28, 0.32, 0.37, 0.44, 0.55, 0.7, 1.0)
    max_refinement_count: int = 5
    # A translating camera does not reveal its focal length, so the cost grows by this ratio per e-fold from the guess.
    prior_weight: float = 0.05
    # Without a focal length tag, images of one size share a camera if they are this much of the scene, ...
    min_shared_image_ratio: float = 0.25
    # ... and most of their pairs fit one focal length about as well as a fundamental matrix.
    max_cost_ratio: float = 2.0
    cost_tolerance: float = 0.1
    min_fitting_pair_ratio: float = 0.7


@dataclass(frozen=True)
class Calibration:
    assignment: CameraAssignment
    fitted_images: frozenset[int]  # those whose focal length was fitted, and explains their pairs


def _compute_cost(residuals: np.ndarray, options: CalibrationOptions) -> float:
    return float(np.sqrt((np.fmin(residuals, options.threshold) ** 2).mean()))


def _compute_calibrated_cost(pair: PairPoints, cameras: Sequence[Camera], options: CalibrationOptions) -> float:
    if (pose := estimate_relative_pose(pair, cameras, options.threshold)) is None:
        return options.threshold
    return _compute_cost(compute_epipolar_residuals(pose, *unproject_pair(pair, cameras)), options)


def _compute_uncalibrated_cost(pair: PairPoints, options: CalibrationOptions) -> float:
    import pycolmap

    points0, points1 = pair.points / np.reshape(pair.pixels_per_unit, (2, 1, 1))
    ransac_options = make_ransac_options(options.threshold)
    if not (estimate := pycolmap.estimate_fundamental_matrix(points0, points1, ransac_options)):
        return options.threshold
    return _compute_cost(np.sqrt(pycolmap.compute_squared_sampson_error(points0, points1, estimate["F"])), options)


def _set_focal_length(camera: Camera, focal_length: float) -> Camera:
    colmap_camera = camera.to_pycolmap()
    params = np.array(camera.params)
    params[colmap_camera.focal_length_idxs()] = focal_length
    return replace(camera, params=tuple(params.tolist()))


def _fit_focal_length(
    images: set[int], pairs: Sequence[PairPoints], cameras: Sequence[Camera], options: CalibrationOptions
) -> tuple[Camera, np.ndarray]:
    """Return the camera of `images` that fits `pairs` best, and the cost of each pair. `cameras` is by image."""
    initial = cameras[min(images)]
    log_guess = np.log(initial.to_pycolmap().mean_focal_length())

    @cache
    def compute_costs(log_focal_length: float) -> np.ndarray:
        camera = _set_focal_length(initial, np.exp(log_focal_length))
        pair_cameras = ([camera if image in images else cameras[image] for image in pair.pair] for pair in pairs)
        return np.array([_compute_calibrated_cost(*item, options) for item in zip(pairs, pair_cameras, strict=True)])

    def compute_objective(log_focal_length: float) -> float:
        penalty = options.prior_weight * abs(log_focal_length - log_guess)
        return float(np.log(compute_costs(log_focal_length) + options.cost_tolerance).mean() + penalty)

    ratios = options.fisheye_candidates if initial.is_wide_angle else options.perspective_candidates
    candidates = np.log(np.multiply(ratios, max(initial.size)))
    index = int(np.argmin([compute_objective(candidate) for candidate in candidates]))
    bounds = candidates[max(index - 1, 0)], candidates[min(index + 1, len(candidates) - 1)]
    refined = minimize_scalar(compute_objective, bounds=bounds, options={"maxiter": options.max_refinement_count}).x
    best = min(log_guess, candidates[index], refined, key=compute_objective)
    return _set_focal_length(initial, np.exp(best)), compute_costs(best)


def calibrate_cameras(
    assignment: CameraAssignment,
    pairs: Sequence[PairPoints],
    camera_options: CameraOptions,
    options: CalibrationOptions,
) -> Calibration:
    """Fit the focal lengths that have no prior, and separate the untagged images that one camera does not explain."""
    records, cameras, indices = assignment.records, assignment.image_cameras, assignment.camera_indices
    groups = defaultdict[Hashable, set[int]](set)
    for image, record in enumerate(records):
        if not cameras[image].has_prior_focal_length:
            is_separate = camera_options.sharing == "per-image"
            groups[get_lens_key(record.metadata) if is_separate else indices[image]].add(image)
    fitted_images, separate_images, new_cameras = set[int](), set[int](), list(assignment.cameras)
    for images in groups.values():
        metadata, is_wide_angle = records[min(images)].metadata, cameras[min(images)].is_wide_angle
        is_large = len(images) > 1 and len(images) >= options.min_shared_image_ratio * len(records)
        is_assumed = camera_options.sharing in ("auto", "per-image") and not has_focal_length_tag(metadata)
        is_assumed &= not is_wide_angle
        usable_pairs = [
            pair
            for pair in (pairs if is_large or not is_assumed else ())
            if not images.isdisjoint(pair.pair)
            and all(image in images or cameras[image].has_prior_focal_length for image in pair.pair)
        ]
        fits = False
        if sample := select_spread_pairs(usable_pairs, options.max_pair_count, options.strongest_pair_ratio):
            camera, costs = _fit_focal_length(images, sample, cameras, options)
            limits = [options.max_cost_ratio * _compute_uncalibrated_cost(pair, options) for pair in sample]
            fitting_ratio = float(np.mean(costs < np.add(limits, options.cost_tolerance)))
            if fits := is_wide_angle or fitting_ratio >= options.min_fitting_pair_ratio:
                fitted_images |= images
                for image in images:  # COLMAP relates fisheye images only through a prior.
                    new_cameras[indices[image]] = replace(camera, has_prior_focal_length=is_wide_angle)
        if is_assumed and not fits:
            separate_images |= images
    assignment = replace(assignment, cameras=new_cameras).separate_images(separate_images)
    return Calibration(assignment, frozenset(fitted_images))
