"""The model check, cycle consistency and the pure rotation test, on generated geometry."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.transform import Rotation

from tests.wide_angle_rendering import make_pose
from wamcli.colmap.calibration import Calibration, CalibrationOptions, calibrate_cameras
from wamcli.colmap.cameras import Camera, CameraAssignment, CameraOptions
from wamcli.colmap.cycle_consistency import find_inconsistent_rotations
from wamcli.colmap.model import SparseModel
from wamcli.colmap.model_check import ModelCheckOptions, find_rigid_images, find_unreliable_images, is_fragment
from wamcli.colmap.pure_rotation import PureRotationOptions, is_pure_rotation
from wamcli.colmap.relative_pose import PairPoints
from wamcli.io.image_records import ImageRecord
from wamcli.io.metadata import ImageMetadata

SIZE = (640, 480)
GUESS = Camera("SIMPLE_RADIAL", SIZE, (768, 320, 240, 0), has_prior_focal_length=False)
POINTS = np.random.default_rng(0).uniform([-2, -1.5, 5], [2, 1.5, 9], (150, 3))
POSES = np.array([make_pose([index - 2.5, 0.4 * (-1) ** index, 0.3 * index], 15 - 6 * index) for index in range(6)])


def make_camera(focal_length):
    return replace(GUESS, params=(focal_length, 320, 240, 0))


def make_pairs(poses, focal_lengths, distortion=0, seed=0):
    """All pairs, with 0.2 px of noise; neighbors have the most matches."""
    rng, pixels = np.random.default_rng(seed), []
    for pose, focal_length in zip(poses, focal_lengths, strict=True):
        rays = POINTS @ pose[:, :3].T + pose[:, 3]
        normalized = rays[:, :2] / rays[:, 2:]
        normalized *= 1 + distortion * (normalized**2).sum(1, keepdims=True)
        pixels.append(rng.normal(focal_length * normalized + [320, 240], 0.2))
    return [
        PairPoints((first, second), np.array([pixels[first], pixels[second]]), (1, 1), 1000 // (second - first))
        for first, second in itertools.combinations(range(len(poses)), 2)
    ]


def make_assignment():
    metadata = ImageMetadata(SIZE, 1, b"", None, 1)
    return CameraAssignment(
        [ImageRecord(str(index), Path(), metadata, None, "") for index in range(6)], [GUESS], [0] * 6
    )


@pytest.fixture
def check_model(colmap_runner):
    def check(pairs=None, **changes):
        model = SparseModel(list("012345"), [make_camera(500)] * 6, POSES, POINTS, [np.arange(len(POINTS))] * 6)
        arguments = pairs or make_pairs(POSES, [500] * 6), Calibration(make_assignment(), frozenset())
        return colmap_runner.call(
            find_unreliable_images, replace(model, **changes), range(6), *arguments, ModelCheckOptions()
        )

    return check


def test_true_model_passes(check_model):
    assert check_model() == {}


def test_image_without_observations_fails(check_model):
    causes = check_model(point_indices=[np.arange(150)] * 5 + [np.zeros(0, int)])
    assert list(causes) == [5] and "triangulated" in causes[5]


def test_image_that_keeps_few_of_its_matches_fails(check_model):
    causes = check_model(point_indices=[np.arange(150)] * 5 + [np.arange(20)])
    assert list(causes) == [5] and "retains only 4%" in causes[5]


def test_model_without_triangulation_angle_fails(check_model):
    assert len(check_model(points=POINTS * 100)) == 6


@pytest.mark.parametrize("params", [(20_000, 320, 240, 0), (500, 320, 240, 3)])
def test_implausible_intrinsics_fail(check_model, params):
    causes = check_model(cameras=[make_camera(500)] * 5 + [replace(GUESS, params=params)])
    assert list(causes) == [5] and "implausible" in causes[5]


def test_reversed_motion_fails(check_model):
    """Negating every translation leaves all epipolar residuals unchanged."""
    assert len(check_model(cam_from_world=POSES * [1, 1, 1, -1])) == 6


def test_misplaced_part_fails_though_it_agrees_with_itself(check_model):
    poses = POSES.copy()
    poses[3:, :, :3] = poses[3:, :, :3] @ Rotation.from_rotvec([0.4, 0, 0.5]).as_matrix()
    pairs = [
        pair for pair in make_pairs(POSES, [500] * 6) if pair.pair == (2, 3) or len({i < 3 for i in pair.pair}) == 1
    ]
    assert sorted(check_model(pairs, cam_from_world=poses)) in ([0, 1, 2], [3, 4, 5])


@pytest.mark.parametrize(
    ("image_count", "component_size", "expected"),
    [(2, 2, False), (2, 3, True), (3, 5, False), (3, 8, True), (5, 50, False)],
)
def test_small_part_of_a_component_is_a_fragment(image_count, component_size, expected):
    assert is_fragment(image_count, component_size, ModelCheckOptions()) == expected


def test_images_joined_only_by_two_view_points_have_no_common_scale():
    groups = [(0, 1, 2), (1, 2, 3), (3, 4), (4, 5)]
    visibility = np.repeat([[image in group for group in groups] for image in range(6)], 20, axis=1)
    assert find_rigid_images(csr_array(visibility.astype(np.int32)), 15).tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("seed", range(4))
def test_pure_rotation_is_told_from_small_parallax_with_unknown_intrinsics(colmap_runner, seed):
    rng = np.random.default_rng(seed)
    focal_lengths, distortion = rng.uniform(400, 900) * rng.choice([1, 1.5], 4), rng.uniform(-0.1, 0.05)
    for baseline, expected in ((0, True), (0.15, False)):
        poses = [make_pose([baseline * index, 0, 0], 6 * index - 9) for index in range(4)]
        pairs = make_pairs(poses, focal_lengths, distortion, seed)
        assert colmap_runner.call(is_pure_rotation, pairs, [GUESS] * 4, PureRotationOptions()) == expected


@pytest.mark.parametrize(("focal_lengths", "camera_count"), [([450] * 6, 1), ([400, 900, 550, 1400, 700, 450], 6)])
def test_untagged_images_share_a_camera_only_if_one_focal_length_fits(colmap_runner, focal_lengths, camera_count):
    arguments = make_assignment(), make_pairs(POSES, focal_lengths), CameraOptions(), CalibrationOptions()
    cameras = colmap_runner.call(calibrate_cameras, *arguments).assignment.cameras
    assert len(cameras) == camera_count
    assert cameras[0].params[0] == pytest.approx(450 if camera_count == 1 else 768, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_cycle_consistency_finds_exactly_the_false_pairs(seed):
    rng = np.random.default_rng(seed)
    poses = Rotation.random(8, rng=rng).as_matrix()
    pairs = sorted(itertools.combinations(range(8), 2), key=lambda pair: pair[1] - pair[0])
    false_pairs = {pairs[index] for index in rng.choice(range(13, len(pairs)), 4)}
    errors = {
        pair: Rotation.from_euler("y", 90 if pair in false_pairs else rng.normal(0, 3), degrees=True) for pair in pairs
    }
    rotations = {(i, j): errors[i, j].as_matrix() @ poses[j] @ poses[i].T for i, j in pairs}
    assert find_inconsistent_rotations(rotations, 25) == false_pairs
