"""PnP for every camera model. Runs in the COLMAP subprocess, and takes COLMAP pixel coordinates."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from wamcli.colmap.cameras import SPHERICAL_MODEL, Camera
from wamcli.colmap.projection import compute_pixels_per_radian, project_rays, unproject_points

if TYPE_CHECKING:
    import pycolmap


@dataclass(frozen=True)
class AbsolutePose:
    cam_from_world: np.ndarray  # (3, 4)
    camera: Camera  # with the refined intrinsics, if they were refined
    inliers: np.ndarray  # (n,) bool


def _has_implausible_intrinsics(camera: "pycolmap.Camera") -> bool:
    return camera.has_bogus_params(min_focal_length_ratio=0.1, max_focal_length_ratio=20, max_extra_param=1)


def _solve_on_pixels(
    points: np.ndarray, world_points: np.ndarray, camera: Camera, tolerance: float, refine: bool
) -> AbsolutePose | None:
    import pycolmap

    colmap_camera, origin = camera.to_pycolmap(), np.median(world_points, axis=0)
    # A camera read from a model is calibrated but has no focal length prior flag, so `refine` is required too.
    estimates_focal_length = refine and not camera.has_prior_focal_length
    estimate = pycolmap.estimate_and_refine_absolute_pose(
        points,
        world_points - origin,
        colmap_camera,
        {"estimate_focal_length": estimates_focal_length, "ransac": {"max_error": tolerance, "random_seed": 0}},
        {"refine_focal_length": refine, "refine_extra_params": refine, "loss_function_scale": tolerance / 4},
    )
    if estimate is None:
        return None
    if _has_implausible_intrinsics(colmap_camera) and not _has_implausible_intrinsics(camera.to_pycolmap()):
        return None
    pose = estimate["cam_from_world"].matrix()
    pose[:, 3] -= pose[:, :3] @ origin
    return AbsolutePose(pose, Camera.from_pycolmap(colmap_camera), np.array(estimate["inlier_mask"], bool))


def _solve_on_rays(rays: np.ndarray, world_points: np.ndarray, camera: Camera, tolerance: float) -> AbsolutePose | None:
    """Solve in a panorama with the resolution of `camera`: only that model lets COLMAP use rays in all directions."""
    height = max(1, round(np.pi * compute_pixels_per_radian(camera)))
    panorama = Camera(SPHERICAL_MODEL, (2 * height, height), (2 * height, height))
    is_valid = np.isfinite(rays).all(1)
    pose = _solve_on_pixels(project_rays(panorama, rays[is_valid]), world_points[is_valid], panorama, tolerance, False)
    if pose is None:
        return None
    is_valid[is_valid] = pose.inliers
    return replace(pose, camera=camera, inliers=is_valid)


def estimate_absolute_pose(
    points: np.ndarray, world_points: np.ndarray, camera: Camera, tolerance: float, refine: bool
) -> AbsolutePose | None:
    """Solve PnP with RANSAC for (n, 2) `points` and (n, 3) `world_points`, with an inlier `tolerance` in pixels.

    With `refine`, the focal length and distortion are optimized too. Return None if RANSAC fails or the intrinsics
    become implausible. Random correspondences also yield a pose, so the caller must check the inlier count.
    A panorama has no such parameters, and those of a fisheye are constant if some point is behind its image plane.
    """
    is_spherical, rays = camera.to_pycolmap().is_spherical(), unproject_points(camera, points)
    if not is_spherical and (rays[:, 2] <= 0).any():
        return _solve_on_rays(rays, world_points, camera, tolerance)
    return _solve_on_pixels(points, world_points, camera, tolerance, refine and not is_spherical)
