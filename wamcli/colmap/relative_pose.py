"""Two-view geometry on rays, for any COLMAP camera model. Runs in the COLMAP subprocess.

Residuals are in units: the pixels of an image reduced to a nominal side of 1000.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from wamcli.colmap.cameras import SPHERICAL_MODEL, Camera
from wamcli.colmap.projection import unproject_points
from wamcli.sfm.view_graph import IndexPair

_MIN_MATCH_COUNT = 8
_MIN_RAY_DEPTH = 0.02


@dataclass(frozen=True)
class PairPoints:
    """The observations of tracks that two images share."""

    pair: IndexPair
    points: np.ndarray  # (2, n, 2) in COLMAP pixel coordinates
    pixels_per_unit: tuple[float, float]
    match_count: int  # before any subsampling
    is_planar: bool = False  # A homography explains nearly all of them.

    def subsample(self, max_count: int) -> Self:
        indices = np.random.default_rng(0).permutation(self.points.shape[1])[:max_count]
        return replace(self, points=self.points[:, indices])


def select_spread_pairs(pairs: Sequence[PairPoints], max_count: int, strongest_ratio: float = 1) -> list[PairPoints]:
    """Return at most `max_count` pairs, spread evenly over the `strongest_ratio` with most matches, strongest first."""
    strongest = sorted(pairs, key=lambda pair: -pair.match_count)[: max(max_count, round(strongest_ratio * len(pairs)))]
    return strongest[:: max(1, -(-len(strongest) // max_count))]


@dataclass(frozen=True)
class Rays:
    directions: np.ndarray  # (n, 3) of unit length
    jacobians: np.ndarray  # (n, 2, 3), the change of a direction per unit in x and in y

    @classmethod
    def from_function(
        cls, unproject: Callable[[np.ndarray], np.ndarray], points: np.ndarray, pixels_per_unit: float
    ) -> Self:
        offsets = np.array([[0, 0], [pixels_per_unit, 0], [0, pixels_per_unit]])
        rays = unproject((points[:, None] + offsets).reshape(-1, 2)).reshape(-1, 3, 3)
        return cls(rays[:, 0], rays[:, 1:] - rays[:, :1])

    @classmethod
    def from_camera(cls, camera: Camera, points: np.ndarray, pixels_per_unit: float) -> Self:
        return cls.from_function(lambda shifted: unproject_points(camera, shifted), points, pixels_per_unit)


def unproject_pair(pair: PairPoints, cameras: Sequence[Camera]) -> tuple[Rays, Rays]:
    first, second = map(Rays.from_camera, cameras, pair.points, pair.pixels_per_unit)
    return first, second


def compute_essential_matrix(pose: np.ndarray) -> np.ndarray:
    """Return the essential matrix of the (3, 4) `pose`, which maps from the first camera to the second."""
    return np.cross(np.eye(3), pose[:, 3] / (np.linalg.norm(pose[:, 3]) or 1)) @ pose[:, :3]


def compute_epipolar_residuals(pose: np.ndarray, first: Rays, second: Rays) -> np.ndarray:
    """Return the (n,) tangent Sampson distances (Terekhov and Larsson, 2023); infinite for an invalid ray."""
    essential = compute_essential_matrix(pose)
    normals1, normals0 = first.directions @ essential.T, second.directions @ essential
    gradients = np.c_[np.matvec(first.jacobians, normals0), np.matvec(second.jacobians, normals1)]
    with np.errstate(all="ignore"):
        residuals = abs((normals1 * second.directions).sum(1)) / np.linalg.norm(gradients, axis=1)
    return np.where(np.isfinite(residuals), residuals, np.inf)


def make_ransac_options(max_error: float) -> dict[str, float]:
    """Tracks have few outliers, so few trials are needed."""
    return {"max_error": max_error, "min_num_trials": 20, "max_num_trials": 200, "random_seed": 0}


def estimate_relative_pose(pair: PairPoints, cameras: Sequence[Camera], threshold: float) -> np.ndarray | None:
    """Return the (3, 4) pose of the second camera in the first, by RANSAC with an inlier `threshold` in units."""
    import pycolmap

    # COLMAP unprojects a point behind the image plane wrongly, unless the camera is spherical.
    is_usable = [
        (unproject_points(camera, points)[:, 2] > _MIN_RAY_DEPTH) | (camera.model == SPHERICAL_MODEL)
        for camera, points in zip(cameras, pair.points, strict=True)
    ]
    points0, points1 = pair.points[:, is_usable[0] & is_usable[1]]
    if len(points0) < _MIN_MATCH_COUNT:
        return None
    options = make_ransac_options(threshold * max(pair.pixels_per_unit))
    estimate = pycolmap.estimate_relative_pose(
        cameras[0].to_pycolmap(), points0, cameras[1].to_pycolmap(), points1, options
    )
    return estimate and estimate["cam2_from_cam1"].matrix()


def verify_on_rays(
    pair: PairPoints, cameras: Sequence[Camera], threshold: float, max_sample_count: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the essential matrix, and the (n,) mask of the matches within `threshold` units of it."""
    pose = estimate_relative_pose(pair.subsample(max_sample_count), cameras, threshold / 2)
    if pose is None:
        return None
    residuals = compute_epipolar_residuals(pose, *unproject_pair(pair, cameras))
    return compute_essential_matrix(pose), residuals < threshold
