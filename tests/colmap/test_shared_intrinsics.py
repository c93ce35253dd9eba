"""Testing a model against other intrinsics."""

from dataclasses import replace

import numpy as np
import pytest

from tests.wide_angle_rendering import make_pose
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel
from wamcli.colmap.model_writing import write_model
from wamcli.colmap.projection import project_rays
from wamcli.colmap.shared_intrinsics import is_merge_acceptable, restore_drifted_focal_lengths


@pytest.mark.parametrize(
    ("separate_error", "merged_error", "expected"), [(0.13, 0.19, True), (0.13, 0.3, False), (0.6, 0.9, False)]
)
def test_merge_tolerates_small_increase_of_low_error(separate_error, merged_error, expected):
    assert is_merge_acceptable(np.array([0.2, merged_error]), np.array([0.2, separate_error])) == expected


def restore_focal_length(directory, yaw_step):
    """Return the focal length of an exact model with 400 px, once a prior of 500 px has been tried."""
    import pycolmap

    rng, camera = np.random.default_rng(0), Camera("SIMPLE_PINHOLE", (640, 480), (400, 320, 240))
    points = rng.uniform([-2, -2, 5], [2, 2, 9], (60, 3))
    poses = np.array([make_pose([0.5 * index, 0.2 * index**2, 0], -yaw_step * index) for index in range(4)])
    keypoints = [rng.normal(project_rays(camera, points @ pose[:, :3].T + pose[:, 3]), 0.1) for pose in poses]
    write_model(SparseModel(list("0123"), [camera] * 4, poses, points, [np.arange(60)] * 4), keypoints, directory)
    model = pycolmap.Reconstruction(directory)
    restore_drifted_focal_lengths(model, [replace(camera, params=(500, 320, 240))] * 4)
    return model.camera(1).mean_focal_length()


@pytest.mark.parametrize(("yaw_step", "expected"), [(0, 500), (12, 400)])
def test_prior_is_restored_only_if_the_motion_does_not_contradict_it(tmp_path, yaw_step, expected):
    assert restore_focal_length(tmp_path / "model", yaw_step) == expected
