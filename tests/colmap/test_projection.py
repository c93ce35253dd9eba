"""Conversion between pixels and rays, against COLMAP in front of the camera and known formulas behind it."""

import numpy as np
import pytest

from tests.wide_angle_rendering import compute_rays, make_fisheye_camera, make_panorama_camera
from wamcli.colmap.cameras import Camera, get_camera_model_ids
from wamcli.colmap.projection import project_rays, project_visible_rays, supports_rear_rays, unproject_points

WIDE_ANGLE_COEFFICIENTS = {"EUCM": [0.6, 1.1], "FOV": [1.1], "DIVISION": [-0.3], "SIMPLE_DIVISION": [-0.3]}


def make_distorted_camera(model):
    """Runs in the COLMAP subprocess."""
    import pycolmap

    camera = pycolmap.Camera.create_from_model_name(1, model, 100, 400, 400)
    params, indices = camera.params.copy(), camera.extra_params_idxs()
    params[indices] = WIDE_ANGLE_COEFFICIENTS.get(model, 1e-3 * (-0.5) ** np.arange(len(indices)) / len(params))
    return Camera(model, (400, 400), tuple(params.tolist()))


def project_with_colmap(camera, rays):
    return camera.to_pycolmap().img_from_cam(rays)


def make_rays(min_degrees, max_degrees):
    angles, azimuths = np.radians(np.linspace(min_degrees, max_degrees, 50)), np.arange(50)
    return np.c_[np.sin(angles) * np.cos(azimuths), np.sin(angles) * np.sin(azimuths), np.cos(angles)]


def test_every_model_agrees_with_colmap_and_is_invertible(colmap_runner):
    for model in colmap_runner.call(get_camera_model_ids):
        camera = colmap_runner.call(make_distorted_camera, model)
        rays = make_rays(0, 88 if supports_rear_rays(camera) else 50)
        expected = colmap_runner.call(project_with_colmap, camera, rays)
        np.testing.assert_allclose(colmap_runner.call(project_rays, camera, 3 * rays), expected, 0, 1e-3, err_msg=model)
        rays = make_rays(0, 104) if supports_rear_rays(camera) else rays
        actual = colmap_runner.call(unproject_points, camera, colmap_runner.call(project_rays, camera, rays))
        np.testing.assert_allclose(actual, rays, atol=1e-5, err_msg=model)


@pytest.mark.parametrize("camera", [make_fisheye_camera(400, 230), make_panorama_camera(400)])
def test_rear_rays_match_the_model_formula(colmap_runner, camera):
    points = np.random.default_rng(0).random((200, 2)) * camera.size
    expected = compute_rays(camera, points)
    assert (expected[:, 2] < 0).sum() > 50
    np.testing.assert_allclose(colmap_runner.call(unproject_points, camera, points), expected, atol=1e-6)


def test_ray_that_distortion_folds_into_the_image_is_not_visible(colmap_runner):
    camera = Camera("SIMPLE_RADIAL", (400, 400), (400, 200, 200, -0.1))
    points = colmap_runner.call(project_visible_rays, camera, np.array([[0.2, 0, 1], [3.1, 0, 1], [0, 0, -1]]))
    assert np.isfinite(points).all(1).tolist() == [True, False, False]
