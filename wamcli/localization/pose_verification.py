"""Rejecting a pose that only a similar structure supports, such as the portico of another building.

Such a pose explains a small part of what the query should see, only some of the map images that show this part match
it, and its points fit loosely. Occlusion or darkness can cause the first two for a true pose, so it takes all three.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from wamcli.colmap.cameras import Camera, make_colmap_transform
from wamcli.colmap.model import compute_camera_centers
from wamcli.colmap.projection import compute_pixels_per_radian, project_visible_rays
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.geometry import transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.localization.options import LocalizationOptions
from wamcli.localization.point_map import PointMap
from wamcli.matching.estimation import compute_pixels_per_unit, count_occupied_cells
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.point_transfer import to_pixels
from wamcli.sfm.tracks import Observations, find_shared_observations


@dataclass(frozen=True)
class PoseHypothesis:
    record: ImageRecord  # of the query
    camera: Camera
    cam_from_world: np.ndarray  # (3, 4)
    inliers: Observations


@dataclass(frozen=True)
class PoseSupport:
    """Ratios from 0 to 1, which `LocalizationOptions` defines."""

    coverage: float
    confirmation: float
    precision: float


class PoseVerifier:
    """Measures poses in `point_map`. `pairs` has the matches from each attempted map image to the query."""

    def __init__(self, point_map: PointMap, colmap_runner: SubprocessRunner, options: LocalizationOptions) -> None:
        self._map, self._colmap_runner, self._options = point_map, colmap_runner, options

    def count_cells(self, points: np.ndarray, camera: Camera) -> int:
        """Count the cells with a point, where 400 cover the image, or `wide_angle_grid_extent` of a wide-angle one."""
        if not camera.is_wide_angle:
            return count_occupied_cells(points, camera.size)
        pixels_per_radian = self._colmap_runner.call(compute_pixels_per_radian, camera)
        side = max(1, round(pixels_per_radian * np.radians(self._options.wide_angle_grid_extent)))
        return count_occupied_cells(points, (side, side))

    def _project_points(self, pose: PoseHypothesis, point_indices: np.ndarray) -> np.ndarray:
        """Return the (n, 2) upright pixels of map points in the query; NaN outside it."""
        rays = self._map.model.points[point_indices] @ pose.cam_from_world[:, :3].T + pose.cam_from_world[:, 3]
        points = self._colmap_runner.call(project_visible_rays, pose.camera, rays)
        return transform_points(np.linalg.inv(make_colmap_transform(pose.record.metadata)), points)

    def _select_matchable(self, pose: PoseHypothesis, image: int) -> Observations:
        """Return the observations of a map image whose rays are within `max_view_angle` of the query's."""
        model, observations = self._map.model, self._map.observations[image]
        map_rays, query_rays = (
            model.points[observations.track_ids] - compute_camera_centers(cam_from_world)
            for cam_from_world in (model.cam_from_world[image], pose.cam_from_world)
        )
        angles = np.arctan2(np.linalg.norm(np.cross(map_rays, query_rays), axis=1), (map_rays * query_rays).sum(1))
        return observations[angles < np.radians(self._options.max_view_angle)]

    def _measure_coverage(self, pose: PoseHypothesis, pairs: Mapping[int, PairMatches]) -> float:
        matchable = [self._select_matchable(pose, image) for image, matches in pairs.items() if len(matches)]
        point_indices = np.setdiff1d(Observations.concatenate(matchable).track_ids, pose.inliers.track_ids)
        projections = self._project_points(pose, point_indices)
        expected_points = np.r_[pose.inliers.points, projections[np.isfinite(projections[:, 0])]]
        return self.count_cells(pose.inliers.points, pose.camera) / self.count_cells(expected_points, pose.camera)

    def _measure_confirmation(self, pose: PoseHypothesis, pairs: Mapping[int, PairMatches]) -> float:
        """Return 1 if too few inliers have a second observation that could contradict the pose."""
        options, (expected_counts, confirmed_counts) = self._options, np.zeros((2, len(pose.inliers)), int)
        tolerance = options.unaligned_tolerance * compute_pixels_per_unit(pose.record.metadata.size)
        for image, matches in pairs.items():
            observations = self._select_matchable(pose, image)
            map_indices, inlier_indices = find_shared_observations(observations, pose.inliers).T
            expected_counts[inlier_indices] += 1
            if len(matches):
                search_radius = to_pixels(options.point_transfer.search_radius, self._map.index.records[image])
                prediction = matches.predict_points(observations.points[map_indices].astype(float), search_radius)
                inlier_indices = inlier_indices[prediction.indices]
                errors = np.linalg.norm(prediction.points - pose.inliers.points[inlier_indices], axis=1)
                confirmed_counts[inlier_indices] += errors < tolerance
        # One observation of each inlier is its source, and confirms nothing.
        expected_count, confirmed_count = ((counts - 1).clip(0).sum() for counts in (expected_counts, confirmed_counts))
        return float(confirmed_count / expected_count) if expected_count >= options.min_inlier_count else 1

    def _measure_precision(self, pose: PoseHypothesis, aligned: Observations) -> float:
        errors = np.linalg.norm(self._project_points(pose, aligned.track_ids) - aligned.points, axis=1)
        tolerance = self._options.aligned_tolerance * compute_pixels_per_unit(pose.record.metadata.size)
        # A few points can fit any pose, so they count against a minimum.
        return float((errors < tolerance).sum() / max(len(aligned), 2 * self._options.min_inlier_count))

    def measure_support(
        self, pose: PoseHypothesis, aligned: Observations, pairs: Mapping[int, PairMatches]
    ) -> PoseSupport:
        """`aligned` are all map points that were aligned in the query, including the outliers."""
        return PoseSupport(
            self._measure_coverage(pose, pairs),
            self._measure_confirmation(pose, pairs),
            self._measure_precision(pose, aligned),
        )


def describe_weak_support(support: PoseSupport, options: LocalizationOptions) -> str | None:
    """Return the failure message if every measure of `support` is below its threshold, and None otherwise."""
    if (
        support.coverage >= options.sufficient_coverage
        or support.confirmation >= options.sufficient_confirmation
        or support.precision >= options.sufficient_precision
    ):
        return None
    return (
        f"it probably shows a similar structure: its inliers cover {100 * support.coverage:.0f} % of the mapped area "
        f"in view, other map images confirm {100 * support.confirmation:.0f} % of them, and "
        f"{100 * support.precision:.0f} % of its aligned points fit the pose; check that the model includes this site"
    )
