"""Testing whether a pure rotation explains the pairs. Runs in the COLMAP subprocess.

Unknown intrinsics let a mapper explain a rotation by spurious depth, with a low reprojection error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from wamcli.colmap.cameras import SPHERICAL_MODEL, Camera
from wamcli.colmap.projection import unproject_points
from wamcli.colmap.relative_pose import (
    PairPoints,
    Rays,
    compute_epipolar_residuals,
    estimate_relative_pose,
    select_spread_pairs,
    unproject_pair,
)


@dataclass(frozen=True, kw_only=True)
class PureRotationOptions:
    max_pair_count: int = 30
    min_parallax_pair_ratio: float = 0.1  # With fewer pairs that show parallax, the camera only rotates.
    quantile: float = 0.75  # of a pair's residuals; forward motion leaves distant points without parallax.
    min_parallax: float = 1.0  # units, at that quantile, ...
    min_parallax_to_noise_ratio: float = 3.0  # ... and relative to the epipolar residuals
    max_prior_ratio: float = 1.3  # The fit may change a focal length by this factor if it has a prior, ...
    max_guess_ratio: float = 8.0  # ... and by this one otherwise.
    max_distortion: float = 0.3  # the relative radial displacement, half a long side from the center


def _unproject_scaled(camera: Camera, scale: float, distortion: float, points: np.ndarray) -> np.ndarray:
    """Unproject as if the focal length were divided by `scale`, with a further radial `distortion`."""
    if camera.model == SPHERICAL_MODEL:
        return unproject_points(camera, points)
    center = camera.to_pycolmap().calibration_matrix()[:2, 2]
    squared_radii = ((2 * (points - center) / max(camera.size)) ** 2).sum(1, keepdims=True)
    return unproject_points(camera, center + (points - center) * scale * (1 + distortion * squared_radii))


def _compute_rotation_residuals(first: Rays, second: Rays) -> np.ndarray:
    """Return the (n, 2) residuals, in units of the second image, of the rotation that aligns the rays robustly."""
    directions0, directions1 = np.nan_to_num(first.directions), np.nan_to_num(second.directions)
    weights = np.ones(len(directions0))
    for _ in range(3):
        differences = Rotation.align_vectors(directions1, directions0, weights)[0].apply(directions0) - directions1
        distances = np.linalg.norm(differences, axis=1)
        weights = 1 / (1 + (distances / (2 * np.median(distances) + 1e-12)) ** 2)
    return np.nan_to_num(np.matvec(second.jacobians, differences) / (second.jacobians**2).sum(2), nan=10)


def _has_parallax(pair: PairPoints, cameras: Sequence[Camera], options: PureRotationOptions) -> bool:

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        """The parameters are the logarithms of the mean scale and of the scale ratio, and the distortion."""
        scales = np.exp(parameters[0] + np.array([0.5, -0.5]) * parameters[1])
        functions = (partial(_unproject_scaled, *item, parameters[2]) for item in zip(cameras, scales, strict=True))
        return _compute_rotation_residuals(
            *map(Rays.from_function, functions, pair.points, pair.pixels_per_unit)
        ).ravel()

    has_priors = all(camera.has_prior_focal_length for camera in cameras)
    log_ratio = np.log(options.max_prior_ratio if has_priors else options.max_guess_ratio)
    limits = np.array([log_ratio, np.log(options.max_guess_ratio), options.max_distortion])
    fit = least_squares(compute_residuals, np.zeros(3), bounds=(-limits, limits), loss="soft_l1", max_nfev=15)
    parallax = np.quantile(np.linalg.norm(fit.fun.reshape(-1, 2), axis=1), options.quantile)
    if parallax < options.min_parallax or (pose := estimate_relative_pose(pair, cameras, 1.5)) is None:
        return False
    residuals = compute_epipolar_residuals(pose, *unproject_pair(pair, cameras))
    noise = np.quantile(residuals, options.quantile, method="lower")
    return bool(parallax > options.min_parallax_to_noise_ratio * min(noise, options.min_parallax))


def is_pure_rotation(pairs: Sequence[PairPoints], cameras: Sequence[Camera], options: PureRotationOptions) -> bool:
    """Return whether a rotation explains nearly all `pairs`. `cameras` is by image, and has not been mapped."""
    # The pairs with the fewest matches have the widest baselines, and end the test soonest.
    sample = select_spread_pairs(pairs, options.max_pair_count)[::-1]
    parallax_count = 0
    for pair in sample:
        parallax_count += _has_parallax(pair, [cameras[image] for image in pair.pair], options)
        if parallax_count > options.min_parallax_pair_ratio * len(sample):
            return False
    return True
