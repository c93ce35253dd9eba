"""A sparse model as plain arrays, so that it can be returned from the COLMAP subprocess."""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from wamcli.colmap.cameras import Camera
from wamcli.colmap.text_model import normalize_text_model
from wamcli.errors import InputError

if TYPE_CHECKING:
    import pycolmap


@dataclass(frozen=True)
class SparseModel:
    """The n registered images of a reconstruction, sorted by name, and its p 3D points."""

    names: list[str]
    cameras: list[Camera]
    cam_from_world: np.ndarray  # (n, 3, 4)
    points: np.ndarray  # (p, 3)
    point_indices: list[np.ndarray]  # per image, the indices of the points that it observes
    reprojection_error: float = 0  # mean, in pixels

    @property
    def camera_centers(self) -> np.ndarray:
        return compute_camera_centers(self.cam_from_world)

    @property
    def mean_track_length(self) -> float:
        return sum(map(len, self.point_indices)) / max(1, len(self.points))

    def compute_id(self) -> str:
        """Return a digest of the names and poses: results localized under one id have the same world frame."""
        return hashlib.sha256(repr(self.names).encode() + self.cam_from_world.tobytes()).hexdigest()[:32]

    def select_images(self, image_indices: list[int]) -> Self:
        """Return a model with only these images, in this order, and all points."""
        return type(self)(
            [self.names[index] for index in image_indices],
            [self.cameras[index] for index in image_indices],
            self.cam_from_world[image_indices],
            self.points,
            [self.point_indices[index] for index in image_indices],
        )

    @classmethod
    def from_pycolmap(cls, model: "pycolmap.Reconstruction") -> Self:
        images = sorted((model.images[image_id] for image_id in model.reg_image_ids()), key=lambda image: image.name)
        point_ids = np.array(sorted(model.point3D_ids()), np.int64)
        return cls(
            [image.name for image in images],
            [Camera.from_pycolmap(image.camera) for image in images],
            np.array([image.cam_from_world().matrix() for image in images]).reshape(-1, 3, 4),
            np.array([model.point3D(point_id).xyz for point_id in point_ids.tolist()]).reshape(-1, 3),
            [
                np.searchsorted(point_ids, np.unique([point.point3D_id for point in image.get_observation_points2D()]))
                for image in images
            ],
            model.compute_mean_reprojection_error(),
        )


def compute_camera_centers(cam_from_world: np.ndarray) -> np.ndarray:
    """Return the (..., 3) camera centers in world coordinates of (..., 3, 4) poses."""
    return -np.einsum("...ji,...j->...i", cam_from_world[..., :3], cam_from_world[..., 3])


def contains_model(model_directory: Path) -> bool:
    return any((model_directory / f"images{suffix}").is_file() for suffix in (".bin", ".txt"))


def read_model(model_directory: Path) -> SparseModel:
    """Read a binary or text COLMAP model. Raise InputError if it is missing or invalid."""
    import pycolmap

    if not contains_model(model_directory):
        raise InputError(f"{model_directory}: contains no COLMAP model (cameras, images and points3D, as .bin or .txt)")
    try:
        if (model_directory / "images.bin").is_file():
            return SparseModel.from_pycolmap(pycolmap.Reconstruction(model_directory))
        with tempfile.TemporaryDirectory() as directory:
            names_by_id = normalize_text_model(model_directory, Path(directory))
            model = pycolmap.Reconstruction(directory)
        for image_id, name in names_by_id.items():
            model.image(image_id).name = name
        return SparseModel.from_pycolmap(model)
    except InputError:
        raise
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        raise InputError(f"{model_directory}: COLMAP cannot read this model: {str(error).strip()}") from None
