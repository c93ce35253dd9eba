"""Verifying the pairs of a database on their shared tracks: on rays if both cameras are known, else on pixels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wamcli.colmap.cameras import Camera, make_colmap_transform
from wamcli.colmap.relative_pose import PairPoints, verify_on_rays
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.geometry import transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.matching.estimation import compute_pixels_per_unit
from wamcli.sfm.options import TwoViewOptions
from wamcli.sfm.tracks import Observations, find_shared_observations
from wamcli.sfm.two_view import TwoViewGeometry, verify_pair
from wamcli.sfm.view_graph import IndexPair


def collect_pair_points(
    pair: IndexPair,
    records: Sequence[ImageRecord],
    observations: Sequence[Observations],
    matches: np.ndarray | None = None,
) -> PairPoints:
    """`matches` are (n, 2) indices into the observations of the two images; by default, all shared tracks."""
    matches = find_shared_observations(observations[pair[0]], observations[pair[1]]) if matches is None else matches
    points = [
        transform_points(make_colmap_transform(records[image].metadata), observations[image].points[indices])
        for image, indices in zip(pair, matches.T, strict=True)
    ]
    first_unit, second_unit = (compute_pixels_per_unit(records[image].metadata.size) for image in pair)
    return PairPoints(pair, np.array(points), (first_unit, second_unit), len(matches))


def verify_with_cameras(
    pair: IndexPair,
    records: Sequence[ImageRecord],
    cameras: Sequence[Camera],
    observations: Sequence[Observations],
    options: TwoViewOptions,
    colmap_runner: SubprocessRunner,
) -> TwoViewGeometry | None:
    """Return None if the pair has too few inliers. `cameras` is by image."""
    pair_cameras = cameras[pair[0]], cameras[pair[1]]
    is_wide_angle = any(camera.is_wide_angle for camera in pair_cameras)
    geometry = None if is_wide_angle else verify_pair(pair, records, observations, options)
    if not is_wide_angle and not (geometry and all(camera.has_prior_focal_length for camera in pair_cameras)):
        return geometry
    matches = find_shared_observations(observations[pair[0]], observations[pair[1]])
    threshold = options.threshold_factor * options.estimation.epipolar_threshold
    points = collect_pair_points(pair, records, observations, matches)
    if not (estimate := colmap_runner.call(verify_on_rays, points, pair_cameras, threshold, options.max_sample_count)):
        return geometry
    essential, inliers = estimate
    if geometry is None:
        is_verified = inliers.sum() >= options.min_shared_track_count
        return TwoViewGeometry(pair, matches, inliers, None, None, essential) if is_verified else None
    if inliers.sum() < options.min_calibrated_ratio * geometry.inliers.sum():  # The prior does not fit.
        return geometry
    return replace(geometry, inliers=geometry.inliers if geometry.homography else inliers, essential=essential)
