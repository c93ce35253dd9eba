"""Conversion between COLMAP pixel coordinates and rays, over the whole sphere. Runs in the COLMAP subprocess.

COLMAP's own conversion ends 90 degrees from the optical axis for every model except EQUIRECTANGULAR: beyond that, it
returns no ray, or a wrong one. A lens of more than 180 degrees has pixels there.
"""

from typing import TYPE_CHECKING

import numpy as np

from wamcli.colmap.cameras import SPHERICAL_MODEL, Camera

if TYPE_CHECKING:
    import pycolmap

# For each distortion coefficient of a fisheye model, the power of the polar angle in its relative displacement.
_FISHEYE_COEFFICIENT_DEGREES = {
    "SIMPLE_FISHEYE": (),
    "FISHEYE": (),
    "SIMPLE_RADIAL_FISHEYE": (2,),
    "RADIAL_FISHEYE": (2, 4),
    "OPENCV_FISHEYE": (2, 4, 6, 8),
    "THIN_PRISM_FISHEYE": (2, 4, 1, 1, 6, 8, 1, 1),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 4, 6, 8, 10, 12, 1, 1, 1, 3, 1, 3),
}
_DIVISION_MODELS = ("SIMPLE_DIVISION", "DIVISION")
_MAX_ROUND_TRIP_ERROR = 1e-3  # radians


def supports_rear_rays(camera: Camera) -> bool:
    """Return whether the model of `camera` can describe rays behind the image plane."""
    return camera.model in (*_FISHEYE_COEFFICIENT_DEGREES, *_DIVISION_MODELS, "EUCM", "FOV", SPHERICAL_MODEL)


def compute_pixels_per_radian(camera: Camera) -> float:
    """Return the mean focal length, or its equivalent at the equator of a panorama."""
    return 1 / camera.to_pycolmap().cam_from_img_threshold(1)


def _normalize_rays(rays: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _scale_polar_angles(rays: np.ndarray, factor: float) -> np.ndarray:
    """Return the unit rays whose angles from the optical axis are `factor` times those of (n, 3) `rays`."""
    angles = factor * np.arctan2(np.hypot(rays[:, 0], rays[:, 1]), rays[:, 2])
    azimuths = np.arctan2(rays[:, 1], rays[:, 0])
    return np.c_[np.sin(angles) * np.cos(azimuths), np.sin(angles) * np.sin(azimuths), np.cos(angles)]


def _make_half_angle_camera(camera: Camera) -> "pycolmap.Camera":
    """Return the fisheye camera that maps half of each polar angle to the same pixel, so that no ray is behind it."""
    colmap_camera, params = camera.to_pycolmap(), np.array(camera.params, float)
    params[colmap_camera.focal_length_idxs()] *= 2
    params[colmap_camera.extra_params_idxs()] *= np.exp2(_FISHEYE_COEFFICIENT_DEGREES[camera.model])
    colmap_camera.params = params
    return colmap_camera


def _unproject_in_closed_form(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Return rays of any length for an EUCM, FOV or division camera."""
    calibration = camera.to_pycolmap().calibration_matrix()
    normalized = (points - calibration[:2, 2]) / calibration.diagonal()[:2]
    radii = np.linalg.norm(normalized, axis=1)
    with np.errstate(all="ignore"):
        if camera.model == "EUCM":
            alpha, beta = camera.params[-2:]
            denominators = alpha * np.sqrt(1 - (2 * alpha - 1) * beta * radii**2) + 1 - alpha
            depths = (1 - alpha**2 * beta * radii**2) / denominators
        elif camera.model == "FOV":
            omega = camera.params[-1]
            depths = np.cos(omega * radii) * np.sinc(omega / (2 * np.pi)) / np.cos(omega / 2)
            depths /= np.sinc(omega * radii / np.pi)
        else:
            depths = 1 + camera.params[-1] * radii**2
    return np.c_[normalized, depths]


def unproject_points(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Return the (n, 3) unit rays of (n, 2) `points` in camera coordinates; NaN where a point has none."""
    points = points.reshape(-1, 2).astype(float)
    if camera.model in _FISHEYE_COEFFICIENT_DEGREES:
        return _scale_polar_angles(_make_half_angle_camera(camera).cam_ray_from_img(points), 2)
    if camera.model in (*_DIVISION_MODELS, "EUCM", "FOV"):
        return _normalize_rays(_unproject_in_closed_form(camera, points))
    return camera.to_pycolmap().cam_ray_from_img(points)


def project_rays(camera: Camera, rays: np.ndarray) -> np.ndarray:
    """Return the (n, 2) pixels of (n, 3) `rays` of any length; not finite where the model is undefined."""
    if camera.model in _FISHEYE_COEFFICIENT_DEGREES:
        return _make_half_angle_camera(camera).img_from_cam(_scale_polar_angles(rays, 0.5))
    if camera.model == "FOV" and (omega := camera.params[-1]):
        # This is an equidistant projection of the rays, once their lateral components are scaled.
        fx, fy, cx, cy = camera.params[:4]
        equidistant = Camera("FISHEYE", camera.size, (fx / abs(omega), fy / abs(omega), cx, cy))
        lateral_scale = 2 * np.tan(abs(omega) / 2)
        return project_rays(equidistant, rays * [lateral_scale, lateral_scale, 1])
    return camera.to_pycolmap().img_from_cam(rays, check_cheirality=camera.model != "EUCM")


def project_visible_rays(camera: Camera, rays: np.ndarray) -> np.ndarray:
    """As `project_rays`, with NaN for a ray outside the image, even if the distortion polynomial maps it inside."""
    points = project_rays(camera, rays)
    is_visible = ((points >= 0) & (points <= camera.size)).all(1)
    round_trip_errors = unproject_points(camera, points[is_visible]) - _normalize_rays(rays[is_visible])
    is_visible[is_visible] = np.linalg.norm(round_trip_errors, axis=1) < _MAX_ROUND_TRIP_ERROR
    return np.where(is_visible[:, None], points, np.nan)
