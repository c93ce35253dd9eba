import cv2
import numpy as np
import pytest

from wamcli.training.depth_views import RadialCamera


@pytest.mark.parametrize("seed", range(3))
def test_camera_projection_matches_opencv_and_round_trips(seed):
    rng = np.random.default_rng(seed)
    rotation_vector, translation, distortion = rng.normal(0, 0.1, 3), np.array([0.2, -0.1, 5]), rng.uniform(-0.1, 0.1)
    camera = RadialCamera(500, np.array([320, 240]), distortion, np.c_[cv2.Rodrigues(rotation_vector)[0], translation])
    points, intrinsics = rng.uniform(-1.5, 1.5, (50, 3)), np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])
    pixels, depth = camera.project(points)
    expected = cv2.projectPoints(points, rotation_vector, translation, intrinsics, np.array([distortion, 0, 0, 0]))[0]
    np.testing.assert_allclose(pixels, expected[:, 0], atol=1e-6)
    np.testing.assert_allclose(camera.unproject(pixels, depth), points, atol=1e-4)
    assert np.isnan(camera.project(camera.unproject(pixels, -depth))[0]).all()
