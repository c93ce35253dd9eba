"""Relative pose ground truth in scenes of `images/` and `pairs.txt`, and the error of an estimate from matches."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import poselib

from wamcli.errors import InputError
from wamcli.evaluation.metrics import compute_pose_error
from wamcli.geometry import compute_symmetric_epipolar_distance
from wamcli.io.text import find_listed_file, parse_numbers, read_data_lines, split_name_pair

AUC_THRESHOLDS_DEGREES = (5, 10, 20)  # degrees, of the AUC
FAILURE_ERROR_DEGREES = 90.0
_MIN_MATCH_COUNT = 5
_VALUES_PER_LINE = 2 + 9 + 9 + 16  # two image rotations, two camera matrices and the relative pose


@dataclass(frozen=True)
class PosePair:
    scene: str
    images: tuple[Path, Path]
    intrinsics: np.ndarray  # (2, 3, 3)
    second_from_first: np.ndarray  # (3, 4)


def _parse_calibration(fields: list[str], location: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, 3, 3) intrinsics and the (3, 4) relative pose in the numeric fields of a line."""
    values = parse_numbers(fields, location)
    intrinsics, pose = values[2:20].reshape(2, 3, 3), values[20:].reshape(4, 4)[:3]
    if values[:2].any():
        raise InputError(f"{location}: the two numbers after the names must be 0; rotated images are not supported")
    if (intrinsics[:, [0, 1], [0, 1]] <= 0).any() or not np.allclose(intrinsics[:, 2], [0, 0, 1]):
        raise InputError(f"{location}: the intrinsics are not two row-major camera matrices")
    if not np.allclose(pose[:, :3] @ pose[:, :3].T, np.eye(3), atol=0.01):
        raise InputError(f"{location}: the pose is not a row-major 4x4 rigid transform")
    return intrinsics, pose


def _read_pair_list(path: Path) -> list[PosePair]:
    image_directory, pairs = path.parent / "images", []

    def is_image_name(name: str) -> bool:
        return find_listed_file(name, [image_directory]).is_file()

    for location, line in read_data_lines(path, is_image_name):
        names_text, *fields = line.rsplit(None, _VALUES_PER_LINE)
        if len(fields) < _VALUES_PER_LINE or len(names_text.split()) < 2:
            raise InputError(
                f"{location}: expected two names and {_VALUES_PER_LINE} numbers, found {len(line.split())} fields"
            )
        intrinsics, pose = _parse_calibration(fields, location)
        names = split_name_pair(names_text, is_image_name, location, f"files in {image_directory}")
        path0, path1 = (find_listed_file(name, [image_directory]) for name in names)
        pairs.append(PosePair(path.parent.resolve().name, (path0, path1), intrinsics, pose))
    return pairs


def read_pose_set(directory: Path) -> list[PosePair]:
    """Read one scene, or a directory of scenes. A line of `pairs.txt` is `NAME0 NAME1 0 0 K0 K1 T_0to1`."""
    list_paths = sorted(directory.glob("pairs.txt")) or sorted(directory.glob("*/pairs.txt"))
    pairs = [pair for path in list_paths for pair in _read_pair_list(path)]
    if not pairs:
        raise InputError(f"{directory}: no pairs found; expected pairs.txt and images/ in it or in its subdirectories")
    return pairs


def score_pose(pair: PosePair, points0: np.ndarray, points1: np.ndarray, ransac_threshold: float) -> float:
    """Return the error in degrees of PoseLib's relative pose from (n, 2) matches, at `ransac_threshold` px."""
    if len(points0) < _MIN_MATCH_COUNT:
        return FAILURE_ERROR_DEGREES
    cameras = [
        {"model": "PINHOLE", "width": 0, "height": 0, "params": [fx, fy, cx, cy]}
        for (fx, _, cx), (_, fy, cy), _ in pair.intrinsics
    ]
    pose, statistics = poselib.estimate_relative_pose(
        points0.astype(float), points1.astype(float), *cameras, {"max_epipolar_error": ransac_threshold}
    )
    if not statistics["num_inliers"] or not pose.t.any():
        return FAILURE_ERROR_DEGREES
    return compute_pose_error(pose.Rt, pair.second_from_first)


def compute_epipolar_precision(pair: PosePair, points0: np.ndarray, points1: np.ndarray, threshold: float) -> float:
    """Return the ratio of (n, 2) matches whose squared symmetric epipolar distance is below `threshold`.

    The points are in pixels; the distance is in normalized camera coordinates.
    """
    essential = np.cross(pair.second_from_first[:, 3], pair.second_from_first[:, :3].T).T
    rays0, rays1 = (
        np.c_[points, np.ones(len(points))] @ np.linalg.inv(intrinsics).T
        for points, intrinsics in zip((points0, points1), pair.intrinsics, strict=True)
    )
    with np.errstate(all="ignore"):
        distances = compute_symmetric_epipolar_distance(essential, rays0, rays1)
    return float((distances < threshold).sum() / max(1, len(distances)))
