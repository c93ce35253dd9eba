"""Localization with panoramas and fisheyes, in a rendered box."""

from contextlib import closing

import numpy as np
import pytest

from tests.helpers import FAST_ARGUMENTS
from tests.wide_angle_rendering import make_fisheye_camera, make_panorama_camera, make_pose, save_box_view
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel
from wamcli.colmap.model_writing import write_model
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.poses import decode_pose
from wamcli.localization.metrics import compute_localization_errors

PANORAMA, FISHEYE = make_panorama_camera(512), make_fisheye_camera(256, 200)
PINHOLE = Camera("PINHOLE", (192, 144), (110, 110, 96, 72))
MAP_POSITIONS = [[-0.3, 0, 0], [0.3, 0.1, 0.2]]
QUERY_POSITION = [0.05, -0.1, -0.1]


def save_map(scene, camera):
    """A model without points."""
    names, poses = ["0.jpg", "1.jpg"], np.array([make_pose(position) for position in MAP_POSITIONS])
    for name, pose in zip(names, poses, strict=True):
        save_box_view(scene / "images" / name, camera, pose)
    model = SparseModel(names, [camera] * 2, poses, np.zeros((0, 3)), [np.zeros(0, int)] * 2)
    with closing(SubprocessRunner()) as colmap_runner:
        colmap_runner.call(write_model, model, [np.zeros((0, 2))] * 2, scene / "sparse")


@pytest.mark.parametrize(
    ("map_camera", "query_camera", "yaw", "expected_model"),
    [
        (PANORAMA, PINHOLE, 130, "SIMPLE_RADIAL"),  # It sees only what is behind the panoramas' image planes.
        (PINHOLE, PANORAMA, 130, "EQUIRECTANGULAR"),
        (FISHEYE, FISHEYE, 15, "OPENCV_FISHEYE"),
    ],
)
def test_query_without_intrinsics_is_localized(wam, tmp_path, map_camera, query_camera, yaw, expected_model):
    expected = make_pose(QUERY_POSITION, yaw)
    save_map(tmp_path, map_camera)
    save_box_view(tmp_path / "queries/query.jpg", query_camera, expected, is_tagged=query_camera is PANORAMA)
    row = wam("localize", tmp_path, "--hloc", "--json", *FAST_ARGUMENTS).json
    assert row["failure"] is None and row["camera"]["model"] == expected_model
    position_error, rotation_error = compute_localization_errors(decode_pose(row["pose"], "pose"), expected)
    assert position_error < 0.1 and rotation_error < 1.5
    assert expected_model in (tmp_path / "localization/hloc/queries.txt").read_text()
