"""The label file of a scene: intrinsics, poses and 3D points, without the images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wamcli.errors import InputError
from wamcli.io.npz import read_npz, write_signed_npz

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SceneLabels:
    image_names: tuple[str, ...]  # image paths, relative to the training directory
    cameras: np.ndarray  # (views, 4): focal length, cx and cy in pixels, and the radial distortion coefficient
    cam_from_world: np.ndarray  # (views, 3, 4)
    points: np.ndarray  # (points, 3)
    visibility: np.ndarray  # (views, points), true if the view observes the point

    @property
    def is_internet_collection(self) -> bool:
        """Whether most images have distinct cameras. Such images vary far more than those of one capture."""
        return len(np.unique(self.cameras[:, 0])) > len(self.cameras) / 2


def save_labels(path: Path, labels: SceneLabels) -> None:
    arrays = {
        "version": FORMAT_VERSION,
        "photos": np.array(labels.image_names),
        "cameras": labels.cameras,
        "cam_from_world": labels.cam_from_world,
        "points": labels.points.astype(np.float32),
        "seen": np.packbits(labels.visibility, axis=1),
    }
    write_signed_npz(path, arrays, compress=True)


def load_labels(path: Path) -> SceneLabels:
    arrays = read_npz(path, "version", "photos", "cameras", "cam_from_world", "points", "seen")
    if arrays is None:
        raise InputError(f"{path}: not a label file written by `wam label`")
    if arrays["version"] > FORMAT_VERSION:
        raise InputError(f"{path}: these labels were written by a newer wam; upgrade to use them")
    visibility = np.unpackbits(arrays["seen"], axis=1, count=len(arrays["points"])).astype(bool)
    image_names = tuple(arrays["photos"].tolist())
    return SceneLabels(image_names, arrays["cameras"], arrays["cam_from_world"], arrays["points"], visibility)
