"""Aachen v1.0's model: poses and tracks from an NVM file, and cameras from a separate list file."""

from array import array
from pathlib import Path

import numpy as np

from wamcli.colmap.cameras import read_camera_list
from wamcli.colmap.model import SparseModel
from wamcli.errors import InputError
from wamcli.io.poses import make_pose_matrix
from wamcli.io.text import normalize_name, parse_numbers, read_data_lines


def read_nvm(path: Path, intrinsics_path: Path) -> SparseModel:
    """Read an NVM_V3 file. Its focal lengths are ignored, and its positions are camera centers."""
    cameras, lines, location = read_camera_list(intrinsics_path), read_data_lines(path), str(path)
    try:
        location, line = next(lines)
        if not line.startswith("NVM_V3") or "R9T" in line:
            raise InputError(f"{location}: expected NVM_V3")
        names, poses = [], []
        location, line = next(lines)
        for _ in range(int(line)):
            location, line = next(lines)
            name, _focal, *fields, _radial, _zero = line.rsplit(None, 10)
            name, values = normalize_name(name), parse_numbers(fields, location)
            pose = make_pose_matrix(values[:4], np.zeros(3), location)
            pose[:, 3] = -pose[:, :3] @ values[4:]
            if name not in cameras:
                raise InputError(f"{location}: {name} has no camera in {intrinsics_path}")
            names.append(name)
            poses.append(pose)
        points, point_indices = array("d"), [array("q") for _ in names]
        location, line = next(lines)
        for point_index in range(int(line)):
            location, line = next(lines)
            fields = line.split()
            if len(fields) != 7 + 4 * int(fields[6]):
                raise ValueError
            points.extend(map(float, fields[:3]))
            for image_index in set(map(int, fields[7::4])):
                point_indices[image_index].append(point_index)
    except InputError:
        raise
    except StopIteration:
        raise InputError(f"{path}: ends too early; the download may be incomplete") from None
    except (ValueError, IndexError):
        raise InputError(f"{location}: not a valid line of an NVM file") from None
    image_cameras = [camera for name in names if (camera := cameras[name][1])]
    model = SparseModel(
        names,
        image_cameras,
        np.array(poses),
        np.reshape(points, (-1, 3)),
        [np.array(indices) for indices in point_indices],
    )
    return model.select_images(sorted(range(len(names)), key=names.__getitem__))
