"""PnP on random correspondences, and on rays in all directions."""

import numpy as np
import pytest

from tests.wide_angle_rendering import compute_rays, intersect_box, make_fisheye_camera, make_panorama_camera, make_pose
from wamcli.colmap.absolute_pose import estimate_absolute_pose
from wamcli.colmap.cameras import Camera
from wamcli.localization.options import LocalizationOptions


def test_pose_from_noise_is_far_below_acceptance_thresholds(colmap_runner):
    rng, camera = np.random.default_rng(0), Camera("SIMPLE_PINHOLE", (640, 480), (600, 320, 240))
    options = LocalizationOptions()
    for count in (40, 2000):
        noise = rng.uniform(0, 480, (count, 2)), rng.normal(size=(count, 3))
        pose = colmap_runner.call(estimate_absolute_pose, *noise, camera, options.unaligned_tolerance, refine=False)
        assert pose is None or pose.inliers.sum() < max(options.min_inlier_count, options.min_inlier_ratio * count) / 2


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("camera", [make_panorama_camera(800), make_fisheye_camera(800, 230)])
def test_pose_from_points_behind_the_image_plane(colmap_runner, camera, refine):
    rng, expected = np.random.default_rng(0), make_pose([0.3, -0.2, 0.5], 40)
    points = rng.random((400, 2)) * camera.size
    points = points[compute_rays(camera, points)[:, 2] < 0]
    world_points = intersect_box(expected, compute_rays(camera, points))
    world_points[:20] = rng.normal(size=(20, 3))
    pose = colmap_runner.call(estimate_absolute_pose, points, world_points, camera, 3, refine)
    assert pose.camera == camera and pose.inliers[20:].all() and not pose.inliers[:20].any()
    np.testing.assert_allclose(pose.cam_from_world, expected, atol=1e-4)
