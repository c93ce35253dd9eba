"""Upright, undistorted JPEGs with a PINHOLE model, for Gaussian splatting loaders. Runs in the COLMAP subprocess."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from wamcli.colmap.cameras import Camera, make_colmap_transform
from wamcli.colmap.model_writing import add_camera, add_image, write_reconstruction
from wamcli.colmap.pinhole_views import PinholeView, UndistortionOptions, select_views
from wamcli.colmap.projection import project_rays, project_visible_rays, unproject_points
from wamcli.geometry import make_pixel_grid, transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.io.metadata import ImageMetadata

if TYPE_CHECKING:
    import pycolmap

_GRID_STRIDE_PX = 4  # The distortion model is evaluated on a grid with this stride, and interpolated.
_SEAM_PADDING_PX = 2  # the radius of bicubic interpolation


@dataclass(frozen=True)
class _ImageGroup:
    """The registered images that share a camera and an EXIF orientation, and therefore their views."""

    camera: Camera
    images: list["pycolmap.Image"]
    records: list[ImageRecord]
    views: list[PinholeView]


def assign_jpeg_names(names: Sequence[str]) -> dict[str, str]:
    """Map `a.heic` to `a.jpg`, or to `a.heic.jpg` if `a.jpg` collides, ignoring case, with another output name."""
    jpeg_names = {name: str(PurePosixPath(name).with_suffix(".jpg")) for name in names}
    name_counts = Counter(name.casefold() for name in jpeg_names.values())
    return {
        name: jpeg_name if name_counts[jpeg_name.casefold()] == 1 else f"{name}.jpg"
        for name, jpeg_name in jpeg_names.items()
    }


def assign_view_names(face_names: Mapping[str, Sequence[str]]) -> dict[tuple[str, str], str]:
    """Map each (image name, face name) to a distinct file name: `a.jpg` for the empty face name, or `a_front.jpg`."""
    stems = {name: jpeg_name.removesuffix(".jpg") for name, jpeg_name in assign_jpeg_names(list(face_names)).items()}
    single_view_names = {f"{stems[name]}.jpg".casefold() for name, faces in face_names.items() if "" in faces}
    separator = "_"
    while True:
        view_names = {
            (name, face): f"{stems[name]}{separator if face else ''}{face}.jpg"
            for name, faces in face_names.items()
            for face in faces
        }
        if not any(face and name.casefold() in single_view_names for (_, face), name in view_names.items()):
            return view_names
        separator += "_"


def _group_images(
    model: "pycolmap.Reconstruction", records: Sequence[ImageRecord], options: UndistortionOptions
) -> list[_ImageGroup]:
    records_by_name = {record.name: record for record in records}
    images_by_key, groups = defaultdict[tuple[int, int], list["pycolmap.Image"]](list), []
    for image in map(model.image, sorted(model.reg_image_ids())):
        images_by_key[image.camera_id, records_by_name[image.name].metadata.orientation].append(image)
    for images in images_by_key.values():
        camera = Camera.from_pycolmap(images[0].camera)
        group_records = [records_by_name[image.name] for image in images]
        groups.append(_ImageGroup(camera, images, group_records, select_views(camera, group_records, options)))
    return groups


def _compute_source_map(camera: Camera, metadata: ImageMetadata, view: PinholeView) -> np.ndarray:
    """Return the (height, width, 2) position in the upright source image of each pixel of `view`."""
    # A panorama's coordinates are discontinuous at its seam and poles, so they cannot be interpolated.
    stride = 1 if view.face_name else _GRID_STRIDE_PX
    width, height = view.camera.size
    grid = make_pixel_grid((width + stride, height + stride), stride)
    rays = unproject_points(view.camera, grid + 0.5) @ view.view_from_source
    upright = transform_points(np.linalg.inv(make_colmap_transform(metadata)), project_rays(camera, rays))
    upright = upright.reshape(grid.shape).astype(np.float32)
    return cv2.warpAffine(upright, np.eye(2, 3) * stride, (width, height))


def _write_images(group: _ImageGroup, view_names: Mapping[tuple[str, str], str], image_directory: Path) -> None:
    metadata, padding = group.records[0].metadata, np.zeros(2, int)
    if group.camera.to_pycolmap().is_spherical():  # The image is periodic along its stored x axis.
        padding = _SEAM_PADDING_PX * abs(metadata.stored_from_upright[0, :2]).astype(int)
    source_maps = [
        _compute_source_map(group.camera, metadata, view) + padding.astype(np.float32) for view in group.views
    ]
    for record in group.records:
        source = np.pad(record.read_image().pixels, [(padding[1],) * 2, (padding[0],) * 2, (0, 0)], "wrap")
        for view, source_map in zip(group.views, source_maps, strict=True):
            pixels = cv2.remap(source, source_map, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
            path = image_directory / view_names[record.name, view.face_name]
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, quality=95, subsampling=0)


def _transfer_observations(
    model: "pycolmap.Reconstruction", image: "pycolmap.Image", views: Sequence[PinholeView], max_error: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each view, the point ids and pixels of the observations that reproject within `max_error` px."""
    observations, pose = image.get_observation_points2D(), image.cam_from_world().matrix()
    point_ids = np.array([observation.point3D_id for observation in observations], np.int64)
    rays = unproject_points(Camera.from_pycolmap(image.camera), np.array([point.xy for point in observations]))
    world_points = np.reshape([model.point3D(point_id).xyz for point_id in point_ids.tolist()], (-1, 3))
    camera_points, results = world_points @ pose[:, :3].T + pose[:, 3], []
    for view in views:
        points = project_visible_rays(view.camera, rays @ view.view_from_source.T)
        errors = np.linalg.norm(project_rays(view.camera, camera_points @ view.view_from_source.T) - points, axis=1)
        is_kept = (errors <= max_error) & (points < view.camera.size).all(1)
        results.append((point_ids[is_kept], points[is_kept]))
    return results


def _build_model(
    source_model: "pycolmap.Reconstruction",
    groups: Sequence[_ImageGroup],
    view_names: Mapping[tuple[str, str], str],
    options: UndistortionOptions,
) -> "pycolmap.Reconstruction":
    """An image with one view keeps its id. A point is kept if the views of two source images observe it."""
    import pycolmap

    model, face_ids = pycolmap.Reconstruction(), itertools.count(max(source_model.reg_image_ids(), default=0) + 1)
    tracks, source_image_counts = defaultdict[int, list[pycolmap.TrackElement]](list), Counter[int]()
    for camera_id, group in enumerate(groups, 1):
        camera = group.views[0].camera.to_pycolmap()
        camera.camera_id = camera_id
        add_camera(model, camera)
        for image in group.images:
            observations = _transfer_observations(source_model, image, group.views, options.max_reprojection_error)
            source_image_counts.update({point_id for point_ids, _ in observations for point_id in point_ids.tolist()})
            for view, (point_ids, points) in zip(group.views, observations, strict=True):
                image_id = next(face_ids) if view.face_name else image.image_id
                pose = view.view_from_source @ image.cam_from_world().matrix()
                add_image(model, image_id, view_names[image.name, view.face_name], camera_id, pose, points)
                for index, point_id in enumerate(point_ids.tolist()):
                    tracks[point_id].append(pycolmap.TrackElement(image_id, index))
    for point_id, elements in sorted(tracks.items()):
        if source_image_counts[point_id] >= 2:
            point = source_model.point3D(point_id)
            model.add_point3D(point.xyz, pycolmap.Track(elements), point.color)
    model.update_point_3d_errors()
    return model


def undistort_model(model_directory: Path, records: Sequence[ImageRecord], output_directory: Path) -> None:
    """Write the undistorted `images/` and their model, `sparse/0/`, to `output_directory`."""
    import pycolmap

    source_model, options = pycolmap.Reconstruction(model_directory), UndistortionOptions()
    groups = _group_images(source_model, records, options)
    view_names = assign_view_names(
        {record.name: [view.face_name for view in group.views] for group in groups for record in group.records}
    )
    for group in groups:
        _write_images(group, view_names, output_directory / "images")
    (output_directory / "sparse" / "0").mkdir(parents=True)
    write_reconstruction(_build_model(source_model, groups, view_names, options), output_directory / "sparse" / "0")
