"""Pose files as hloc writes them: `name qw qx qy qz tx ty tz`, world to camera."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from scipy.spatial.transform import Rotation

from wamcli.errors import InputError
from wamcli.io.text import NameIndex, normalize_name, parse_numbers, read_data_lines


def make_pose_matrix(quaternion: np.ndarray, translation: np.ndarray, location: str) -> np.ndarray:
    """Return the (3, 4) matrix [R | t]. `quaternion` is (w, x, y, z); `location` prefixes the error message."""
    if len(quaternion) != 4 or abs(np.linalg.norm(quaternion) - 1) > 0.01:
        raise InputError(f"{location}: the rotation is not a unit quaternion, w first")
    return np.c_[Rotation.from_quat(quaternion, scalar_first=True).as_matrix(), translation]


def decode_pose(values: Sequence[float] | np.ndarray, location: str) -> np.ndarray:
    """Return the (3, 4) pose of `values`, which are (qw, qx, qy, qz, tx, ty, tz)."""
    return make_pose_matrix(np.asarray(values[:4]), np.asarray(values[4:]), location)


def encode_pose(cam_from_world: np.ndarray) -> list[float]:
    """Return (qw, qx, qy, qz, tx, ty, tz), with qw >= 0, for a (3, 4) pose."""
    quaternion = Rotation.from_matrix(cam_from_world[:, :3]).as_quat(canonical=True, scalar_first=True)
    return [*quaternion.tolist(), *cam_from_world[:, 3].tolist()]


def compute_short_names(names: Collection[str]) -> dict[str, str]:
    """Map each name to its basename, as hloc does, or to itself if the basename is not unique."""
    basename_counts = Counter(PurePosixPath(name).name for name in names)
    return {name: basename if basename_counts[basename := PurePosixPath(name).name] == 1 else name for name in names}


def format_poses(poses: Mapping[str, Sequence[float] | None]) -> str:
    """Return the text of a pose file. `poses` maps names to results of `encode_pose`; None values are skipped."""
    short_names = compute_short_names(poses)
    rows = ([short_names[name], *map(repr, pose)] for name, pose in poses.items() if pose is not None)
    return "".join(" ".join(row) + "\n" for row in rows)


def read_poses(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Return the (3, 4) pose of each of `names` that `path` lists.

    Either the file or `names` may omit an image's directories, provided that its basename is unique.
    """
    poses, short_names = dict[str, np.ndarray](), compute_short_names(names)
    name_index = NameIndex([*names, *short_names.values()])
    for location, line in read_data_lines(path, name_index.resolve):
        name, *fields = line.rsplit(None, 7)
        if len(fields) != 7:
            raise InputError(f"{location}: expected NAME QW QX QY QZ TX TY TZ")
        pose = decode_pose(parse_numbers(fields, location), location)
        if not np.array_equal(poses.setdefault(normalize_name(name), pose), pose):
            raise InputError(f"{location}: {name} is already listed with another pose")
    poses_by_short_name = {short_name: poses[name] for name, short_name in compute_short_names(poses).items()}
    # Directories are dropped on one side only, so day/a.jpg is never scored against night/a.jpg.
    candidates = {
        name: poses.get(key, poses.get(normalize_name(short_names[name]), poses_by_short_name.get(key)))
        for name, key in zip(names, map(normalize_name, names), strict=True)
    }
    return {name: pose for name, pose in candidates.items() if pose is not None}
