"""Choosing the PINHOLE views into which a camera's images are undistorted. Runs in the COLMAP subprocess."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from wamcli.colmap.cameras import Camera, make_colmap_transform
from wamcli.colmap.projection import compute_pixels_per_radian, project_visible_rays, supports_rear_rays
from wamcli.geometry import get_size, make_pixel_grid, make_resize_transform, transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.io.images import MAX_WARP_SIDE
from wamcli.io.metadata import ImageMetadata

# The rotation vector in degrees from the panorama's camera coordinates to those of each cube face.
_CUBE_FACE_ROTATIONS = {
    "front": (0, 0, 0),
    "right": (0, -90, 0),
    "back": (0, 180, 0),
    "left": (0, 90, 0),
    "up": (-90, 0, 0),
    "down": (90, 0, 0),
}
_FIELD_OF_VIEW_STEP_COUNT = 128
_CIRCLE_DETECTION_SIDE_PX, _RING_COUNT = 256, 100


@dataclass(frozen=True, kw_only=True)
class UndistortionOptions:
    """The extent of a wide-angle camera's view, and the observations that any view keeps."""

    max_field_of_view: float = 120  # degrees, horizontally and vertically; an edge is then stretched fourfold
    max_side_ratio: float = 2  # of the source image's long side
    circle_sample_count: int = 8  # images of a camera in which its image circle is measured
    max_black_level: int = 24  # of 255; a pixel that is no brighter in any sample is unlit
    min_lit_ratio: float = 0.5  # of the pixels of a ring inside the image circle
    circle_margin: float = 0.04  # ratio of the circle's radius, which excludes its blurred edge
    max_reprojection_error: float = 4  # px of the view, as in COLMAP's mapper


@dataclass(frozen=True)
class PinholeView:
    """A perspective view from the center of a source camera. Its principal point is centered, as loaders assume."""

    camera: Camera
    view_from_source: np.ndarray  # (3, 3) rotation between their camera coordinates
    face_name: str = ""  # empty for the only view of a camera


def _make_pinhole_camera(focal_lengths: np.ndarray, size: np.ndarray) -> Camera:
    width, height = np.clip(size, 1, MAX_WARP_SIDE).astype(int).tolist()
    return Camera("PINHOLE", (width, height), (*focal_lengths.tolist(), width / 2, height / 2))


def _compute_upright_from_stored(metadata: ImageMetadata) -> np.ndarray:
    """Return the 3x3 rotation from pre-EXIF to upright camera coordinates."""
    upright_from_stored = np.eye(3)
    upright_from_stored[:2, :2] = metadata.stored_from_upright[:2, :2].T
    # A mirrored image stays mirrored, like the model that was reconstructed from it.
    upright_from_stored[0] *= np.linalg.det(upright_from_stored)
    return upright_from_stored


def _make_cube_faces(camera: Camera) -> list[PinholeView]:
    """Return six views of 90 degrees, whose centers have the resolution of the panorama's equator."""
    side = max(1, round(2 * compute_pixels_per_radian(camera)))
    face_camera = _make_pinhole_camera(np.full(2, side / 2), np.full(2, side))
    return [
        PinholeView(face_camera, cv2.Rodrigues(np.radians(rotation))[0].round(), face_name)
        for face_name, rotation in _CUBE_FACE_ROTATIONS.items()
    ]


def _compute_radii(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Return the distances of (..., 2) `points` from the principal point, in focal lengths."""
    return np.linalg.norm(transform_points(np.linalg.inv(camera.to_pycolmap().calibration_matrix()), points), axis=-1)


def _measure_image_circle(camera: Camera, records: Sequence[ImageRecord], options: UndistortionOptions) -> float:
    """Return the radius in focal lengths beyond which `records` are black, or infinity if their corners are lit."""
    samples = records[:: -(-len(records) // options.circle_sample_count)]
    metadata, size = records[0].metadata, (_CIRCLE_DETECTION_SIDE_PX, _CIRCLE_DETECTION_SIDE_PX)
    images = (record.read_image(2 * _CIRCLE_DETECTION_SIDE_PX).pixels for record in samples)
    brightness = np.max([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images], axis=(0, 3))
    colmap_from_sample = make_colmap_transform(metadata) @ make_resize_transform(get_size(brightness), metadata.size)
    radii = _compute_radii(camera, transform_points(colmap_from_sample, make_pixel_grid(size)))
    pixel_counts, ring_edges = np.histogram(radii, _RING_COUNT)
    lit_counts, _ = np.histogram(radii[brightness > options.max_black_level], ring_edges)
    lit_rings = np.flatnonzero(lit_counts > options.min_lit_ratio * pixel_counts)
    if not len(lit_rings) or lit_rings[-1] == _RING_COUNT - 1:
        return np.inf
    return float(ring_edges[lit_rings[-1]] * (1 - options.circle_margin))


def _fit_wide_angle_view(
    camera: Camera, circle_radius: float, options: UndistortionOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the focal lengths and size of the view of largest solid angle within the image and its image circle."""
    focal_lengths = camera.to_pycolmap().calibration_matrix().diagonal()[:2]
    max_angles = np.arctan(options.max_side_ratio * max(camera.size) / 2 / focal_lengths)
    angles = np.linspace(0, max_angles.clip(None, np.radians(options.max_field_of_view / 2)), _FIELD_OF_VIEW_STEP_COUNT)
    corner_angles = np.stack(np.meshgrid(*angles.T), -1)
    corners, is_valid = np.tan(corner_angles).reshape(-1, 2), np.ones(corner_angles.shape[:2], bool)
    for signs in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        points = project_visible_rays(camera, np.c_[corners * signs, np.ones(len(corners))])
        is_valid &= (_compute_radii(camera, points) < circle_radius).reshape(is_valid.shape)
    is_rectangle_valid = np.logical_and.accumulate(np.logical_and.accumulate(is_valid, 0), 1)
    # The solid angle of a rectangle increases with the product of the sines of its half angles.
    best = np.argmax(is_rectangle_valid * np.sin(corner_angles).prod(-1))
    return focal_lengths, 2 * focal_lengths * corners[best]


def _fit_perspective_view(camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Return the focal lengths and size of the largest centered view without blank pixels."""
    import pycolmap

    undistorted = pycolmap.undistort_camera(pycolmap.UndistortCameraOptions(), camera.to_pycolmap())
    principal_point = undistorted.params[2:]
    half_size = np.minimum(principal_point, [undistorted.width, undistorted.height] - principal_point)
    return undistorted.params[:2].copy(), (2 * half_size).round()


def select_views(camera: Camera, records: Sequence[ImageRecord], options: UndistortionOptions) -> list[PinholeView]:
    """Return the upright views for `records`, which share `camera` and one EXIF orientation."""
    if camera.to_pycolmap().is_spherical():
        return _make_cube_faces(camera)
    if supports_rear_rays(camera):
        focal_lengths, size = _fit_wide_angle_view(camera, _measure_image_circle(camera, records, options), options)
    else:
        focal_lengths, size = _fit_perspective_view(camera)
    upright_from_stored = _compute_upright_from_stored(records[0].metadata)
    axis_permutation = abs(upright_from_stored[:2, :2])
    pinhole = _make_pinhole_camera(axis_permutation @ focal_lengths, axis_permutation @ size)
    return [PinholeView(pinhole, upright_from_stored)]
