"""Triangulating tracks at known poses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wamcli.colmap.model import compute_camera_centers
from wamcli.localization.options import TriangulationOptions
from wamcli.sfm.tracks import Observations


@dataclass(frozen=True)
class Rays:
    """The observations of one image, as directions from its camera center."""

    directions: np.ndarray  # (n, 3) unit vectors in camera coordinates; NaN where unprojection fails
    focal_length: float  # units per radian


def _compute_directions(rays: Rays, cam_from_world: np.ndarray) -> np.ndarray:
    """Return the (n, 3) unit directions of `rays` in world coordinates."""
    directions = np.nan_to_num(rays.directions, nan=1) @ cam_from_world[:, :3]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _compute_weights(
    world_points: np.ndarray, rays: Rays, cam_from_world: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the robust weight of each ray, and the mask of the rays that reproject within `tolerance` units."""
    camera_points = world_points @ cam_from_world[:, :3].T + cam_from_world[:, 3]
    depths = (camera_points * rays.directions).sum(1)
    is_in_front = depths > 0
    with np.errstate(all="ignore"):
        residuals = camera_points / depths[:, None] - rays.directions  # in the plane normal to each ray
        errors = np.linalg.norm(residuals, axis=1) * rays.focal_length
        inliers = is_in_front & (errors < tolerance)
        weights = rays.focal_length**2 / (camera_points**2).sum(1) / (1 + (4 * errors / tolerance) ** 2) ** 2
    return np.where(is_in_front, np.nan_to_num(weights), 0).astype(np.float32), inliers


def triangulate_tracks(
    cam_from_world: np.ndarray,
    observations: Sequence[Observations],
    rays: Sequence[Rays],
    options: TriangulationOptions,
) -> tuple[np.ndarray, list[Observations]]:
    """Return the (p, 3) points, and each image's inlier observations, whose track ids then index the points.

    `cam_from_world` is (images, 3, 4). Each iteration minimizes the weighted distances of the points from their rays.
    """
    track_ids = [image_observations.track_ids for image_observations in observations]
    track_count = 1 + max(ids.max(initial=-1) for ids in track_ids)
    centers = compute_camera_centers(cam_from_world)
    origin = centers.mean(0)  # Georeferenced coordinates would lose their precision in the normal equations.
    inliers = [np.isfinite(image_rays.directions).all(1) for image_rays in rays]
    weights = [mask.astype(np.float32) for mask in inliers]
    for tolerance in options.reprojection_tolerances:
        normal_matrices, right_sides = np.zeros((track_count, 3, 3)), np.zeros((track_count, 3))
        for image, ids in enumerate(track_ids):
            directions = _compute_directions(rays[image], cam_from_world[image])
            projectors = (np.eye(3) - directions[:, :, None] * directions[:, None]) * weights[image][:, None, None]
            normal_matrices[ids] += projectors
            right_sides[ids] += projectors @ (centers[image] - origin)
        normal_matrices[:, range(3), range(3)] += 1e-13 * np.einsum("nii->n", normal_matrices)[:, None] + 1e-30
        points = np.linalg.solve(normal_matrices, right_sides[..., None])[..., 0] + origin
        for image, ids in enumerate(track_ids):
            weights[image], inliers[image] = _compute_weights(
                points[ids], rays[image], cam_from_world[image], tolerance
            )

    direction_sums, view_counts = np.zeros((track_count, 3)), np.zeros(track_count)
    for image, (ids, mask) in enumerate(zip(track_ids, inliers, strict=True)):
        direction_sums[ids[mask]] += _compute_directions(rays[image], cam_from_world[image])[mask]
        view_counts[ids[mask]] += 1
    max_mean_norm = np.cos(np.radians(options.min_angle) / 2)
    is_valid = (view_counts > 1) & (np.linalg.norm(direction_sums, axis=1) < view_counts * max_mean_norm)
    point_indices = np.cumsum(is_valid) - 1
    valid_parts = (part[mask & is_valid[part.track_ids]] for part, mask in zip(observations, inliers, strict=True))
    return points[is_valid], [Observations(point_indices[part.track_ids], part.points) for part in valid_parts]
