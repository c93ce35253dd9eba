"""Triangulation at known poses."""

import numpy as np
import pytest

from tests.rendering import make_camera
from wamcli.localization.options import TriangulationOptions
from wamcli.localization.triangulation import Rays, triangulate_tracks
from wamcli.sfm.tracks import Observations


@pytest.mark.parametrize("origin", [0, 5e6])
@pytest.mark.parametrize("depth", [3.3, -3.3])
def test_triangulate_tracks_recovers_points_and_rejects_outliers(origin, depth):
    expected = np.random.default_rng(0).uniform(-1, 1, (200, 3)) + np.array([0, 0, depth])
    poses = np.array([make_camera(degrees, (320, 240)).cam_from_world for degrees in (-20, -10, 0, 10, 20)])
    camera_points = [expected @ pose[:, :3].T + pose[:, 3] for pose in poses]
    camera_points[2][:20, :2] += 0.1
    poses[:, :, 3] -= poses[:, :, :3] @ np.full(3, origin)
    observations = [Observations(np.arange(200), points[:, :2]) for points in camera_points]
    rays = [Rays(points / np.linalg.norm(points, axis=1, keepdims=True), 500) for points in camera_points]
    actual, inliers = triangulate_tracks(poses, observations, rays, TriangulationOptions())
    assert np.allclose(actual - origin, expected, atol=1e-3) and list(map(len, inliers)) == [200, 200, 180, 200, 200]
