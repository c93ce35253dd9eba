"""Building and writing pycolmap reconstructions. Runs in the COLMAP subprocess."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wamcli.colmap.model import SparseModel
from wamcli.errors import InputError

if TYPE_CHECKING:
    import pycolmap

_PLY_POINT_BYTES = 15  # a float32 position and an 8-bit color


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Raise InputError for a failed write, which COLMAP reports as a failed internal check without the errno."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        message = f"{directory}: COLMAP failed to write; check the free disk space ({str(error).strip()})"
        raise InputError(message) from error


def write_reconstruction(model: "pycolmap.Reconstruction", directory: Path) -> None:
    """Write a binary model and read it back, as COLMAP does not check that its writes succeed."""
    import pycolmap

    with translate_write_errors(directory):
        model.write(directory)
        stored = pycolmap.Reconstruction(directory)
        if stored.summary() != model.summary():
            raise RuntimeError("the model was written incompletely")


def write_ply(model: "pycolmap.Reconstruction", path: Path) -> None:
    """Write the points of `model`, and verify the file size, as COLMAP does not check that its writes succeed."""
    with translate_write_errors(path.parent):
        model.export_PLY(path)
        if len(path.read_bytes().partition(b"end_header\n")[2]) != _PLY_POINT_BYTES * model.num_points3D():
            raise RuntimeError(f"{path.name} was written incompletely")


def add_camera(model: "pycolmap.Reconstruction", camera: "pycolmap.Camera") -> None:
    """Add `camera` and a single-sensor COLMAP rig with the same id."""
    import pycolmap

    rig = pycolmap.Rig(rig_id=camera.camera_id)
    rig.add_ref_sensor(camera.sensor_id)
    model.add_camera(camera)
    model.add_rig(rig)


def add_image(
    model: "pycolmap.Reconstruction", image_id: int, name: str, camera_id: int, pose: np.ndarray, points: np.ndarray
) -> None:
    """Add a registered image in a single-image frame. `pose` is the (3, 4) cam_from_world; `points` is (k, 2)."""
    import pycolmap

    image = pycolmap.Image(name=name, keypoints=points, camera_id=camera_id, image_id=image_id)
    frame = pycolmap.Frame(frame_id=image_id, rig_id=camera_id, rig_from_world=pycolmap.Rigid3d(pose))
    frame.add_data_id(image.data_id)
    image.frame_id = image_id
    model.add_frame(frame)
    model.add_image(image)
    model.register_frame(image_id)


def write_model(model: SparseModel, keypoints: Sequence[np.ndarray], output_directory: Path) -> None:
    """Write `model` to a new directory. `keypoints[i][k]` is the observation of point `model.point_indices[i][k]`."""
    import pycolmap

    reconstruction = pycolmap.Reconstruction()
    point_ids = [reconstruction.add_point3D(point, pycolmap.Track()) for point in model.points]
    for image_index, name in enumerate(model.names):
        camera = model.cameras[image_index].to_pycolmap()
        camera.camera_id = image_index + 1
        add_camera(reconstruction, camera)
        add_image(
            reconstruction,
            image_index + 1,
            name,
            image_index + 1,
            model.cam_from_world[image_index],
            keypoints[image_index],
        )
        for keypoint_index, point_index in enumerate(model.point_indices[image_index].tolist()):
            reconstruction.add_observation(
                point_ids[point_index], pycolmap.TrackElement(image_index + 1, keypoint_index)
            )
    reconstruction.update_point_3d_errors()
    output_directory.mkdir()
    write_reconstruction(reconstruction, output_directory)
