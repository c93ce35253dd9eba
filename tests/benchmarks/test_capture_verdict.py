from dataclasses import replace

import numpy as np
import pytest

from benchmarks.capture_format import Capture
from benchmarks.capture_renderer import make_pose
from benchmarks.capture_verdict import HONESTLY_FAILED, RIGHT, SILENTLY_WRONG, score_models
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel

POSES = {f"{index}.jpg": make_pose([0, 0, index], 3 * index) for index in range(10)}
NAMES = list(POSES)
CAPTURE = Capture("test", [NAMES], POSES)
BACKWARD_POSES = {name: pose * [1, 1, 1, -1] for name, pose in POSES.items()}


def make_model(poses=POSES, names=NAMES):
    cameras = [Camera("SIMPLE_PINHOLE", (640, 480), (500, 320, 240))] * len(names)
    return SparseModel(names, cameras, np.array([poses[name] for name in names]), np.zeros((0, 3)), [])


def get_verdict(capture, *models, exit_code=0):
    return score_models(capture, exit_code, models)["verdict"]


def test_scores_are_invariant_to_a_similarity_transform():
    transform = np.r_[make_pose([1, 2, 3], 40, 20), [[0, 0, 0, 1]]]
    poses = {name: pose @ transform * [1, 1, 1, 7] for name, pose in POSES.items()}
    result = score_models(CAPTURE, 0, [make_model(poses)])
    assert (result["verdict"], result["registered"], result["auc5"]) == (RIGHT, 10, pytest.approx(100))


@pytest.mark.parametrize(
    "poses",
    [BACKWARD_POSES, POSES | {"4.jpg": make_pose([0, 0, 4], 25)}, POSES | {"4.jpg": make_pose([9, 0, 4], 12)}],
    ids=["backward", "one rotated image", "one displaced image"],
)
def test_wrong_poses_are_silently_wrong_only_with_exit_code_0(poses):
    assert get_verdict(CAPTURE, make_model(poses)) == SILENTLY_WRONG
    assert get_verdict(CAPTURE, make_model(poses), exit_code=1) == HONESTLY_FAILED


def test_one_model_must_contain_90_percent_of_a_group():
    assert get_verdict(CAPTURE, make_model(names=NAMES[:9])) == RIGHT
    assert get_verdict(CAPTURE, make_model(names=NAMES[:8]), make_model(names=NAMES[7:])) == HONESTLY_FAILED


def test_every_model_is_checked():
    assert get_verdict(CAPTURE, make_model(), make_model(BACKWARD_POSES, NAMES[:3])) == SILENTLY_WRONG


def test_each_group_needs_its_own_model():
    capture = replace(CAPTURE, groups=[NAMES[:5], NAMES[5:]])
    first, second = (make_model(names=group) for group in capture.groups)
    assert get_verdict(capture, first, second) == RIGHT
    assert get_verdict(capture, first) == HONESTLY_FAILED
    assert get_verdict(capture, make_model(names=NAMES[:6])) == SILENTLY_WRONG


def test_pure_rotation_is_right_only_with_exit_code_1():
    capture = replace(CAPTURE, is_pure_rotation=True)
    assert get_verdict(capture, make_model()) == SILENTLY_WRONG
    assert [get_verdict(capture, exit_code=code) for code in (1, 2)] == [RIGHT, HONESTLY_FAILED]


def test_direction_of_a_negligible_baseline_is_ignored():
    capture = replace(CAPTURE, poses=POSES | {"1.jpg": make_pose([0, 0, 1e-4])})
    model = make_model(POSES | {"1.jpg": make_pose([0, 0, -1e-4])})
    assert score_models(capture, 0, [model])["auc5"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("constraints", "poses", "expected"),
    [
        ({"moves_forward": True, "turn_degrees": [3], "focal_length": 510}, POSES, RIGHT),
        ({"moves_forward": True}, BACKWARD_POSES, SILENTLY_WRONG),
        ({"turn_degrees": [23, 31]}, POSES, SILENTLY_WRONG),
        ({"focal_length": 250}, POSES, SILENTLY_WRONG),
        ({"camera_model": "EQUIRECTANGULAR"}, POSES, SILENTLY_WRONG),
    ],
)
def test_constraints_replace_poses(constraints, poses, expected):
    assert get_verdict(Capture("test", [NAMES], constraints=constraints), make_model(poses)) == expected


def test_capture_round_trip(tmp_path):
    CAPTURE.write(tmp_path, dict.fromkeys(NAMES, b""))
    assert score_models(Capture.read(tmp_path), 0, [make_model()])["auc5"] == pytest.approx(100)
