"""Testing a model against other intrinsics: shared, separate or prior ones. Runs in the COLMAP subprocess."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wamcli.colmap.cameras import Camera
from wamcli.colmap.model_writing import add_camera, add_image

if TYPE_CHECKING:
    import pycolmap


@dataclass(frozen=True, kw_only=True)
class CameraMergeOptions:
    focal_length_tolerance: float = 0.08  # Cameras within this relative distance of the median are similar.
    min_similar_count: int = 4
    min_similar_ratio: float = 0.8  # of the cameras with one image size
    # The largest accepted factor on any image's median reprojection error; an incorrect merge exceeds it.
    max_error_ratio: float = 1.3
    # Separate cameras also absorb the principal point offset of a real lens, which is measurable with precise tracks.
    error_tolerance_px: float = 0.05
    min_zoom_deviation: float = 0.025  # of an image's own focal length from the median, if sharing does not fit
    max_zoomed_ratio: float = 0.34  # With more such images, the median means nothing.
    max_prior_drift: float = 0.15  # the logarithm of a focal length's ratio to its prior
    function_tolerance: float = 1e-4  # of the bundle adjustment
    max_iteration_count: int = 30


_OPTIONS = CameraMergeOptions()


def _select_representative_cameras(model: "pycolmap.Reconstruction") -> dict[int, int]:
    """Map the id of each camera to be merged to that of the equally sized camera with the median focal length."""
    cameras_by_size: dict[tuple[int, int], list[pycolmap.Camera]] = {}
    for camera_id in sorted({model.image(image_id).camera_id for image_id in model.reg_image_ids()}):
        if not (camera := model.camera(camera_id)).has_prior_focal_length:
            cameras_by_size.setdefault((camera.width, camera.height), []).append(camera)
    representative_ids: dict[int, int] = {}
    for cameras in cameras_by_size.values():
        median_camera = sorted(cameras, key=lambda camera: camera.mean_focal_length())[len(cameras) // 2]
        similar_cameras = [
            camera
            for camera in cameras
            if abs(camera.mean_focal_length() / median_camera.mean_focal_length() - 1) < _OPTIONS.focal_length_tolerance
        ]
        if len(similar_cameras) >= max(_OPTIONS.min_similar_count, _OPTIONS.min_similar_ratio * len(cameras)):
            representative_ids |= {camera.camera_id: median_camera.camera_id for camera in similar_cameras}
    return representative_ids


def _copy_with_cameras(
    model: "pycolmap.Reconstruction", cameras: Mapping[int, "pycolmap.Camera"]
) -> "pycolmap.Reconstruction":
    """Return a copy of `model` with `cameras`, by image id, and with its points renumbered from 1 in the same order."""
    import pycolmap

    result = pycolmap.Reconstruction()
    for image in map(model.image, sorted(model.reg_image_ids())):
        if not result.exists_camera((camera := cameras[image.image_id]).camera_id):
            add_camera(result, camera)
        points = np.reshape([point.xy for point in image.points2D], (-1, 2))
        add_image(result, image.image_id, image.name, camera.camera_id, image.cam_from_world().matrix(), points)
    for point in map(model.point3D, sorted(model.point3D_ids())):
        result.add_point3D(point.xyz, pycolmap.Track(point.track.elements))
    return result


def _compute_median_errors(model: "pycolmap.Reconstruction") -> np.ndarray:
    """Return the median reprojection error in pixels of each registered image, ordered by id."""
    medians = []
    for image in map(model.image, sorted(model.reg_image_ids())):
        observations = image.get_observation_points2D()
        world_points = np.reshape([model.point3D(point.point3D_id).xyz for point in observations], (-1, 3))
        camera_points = image.cam_from_world() * world_points
        residuals = image.camera.img_from_cam(camera_points) - np.reshape([point.xy for point in observations], (-1, 2))
        medians.append(np.median(np.linalg.norm(residuals, axis=1)) if observations else 0)
    return np.array(medians)


def is_merge_acceptable(merged_errors: np.ndarray, separate_errors: np.ndarray) -> bool:
    """Return whether no image's median reprojection error, in pixels, increases too much with merged cameras."""
    return bool((merged_errors <= _OPTIONS.max_error_ratio * separate_errors + _OPTIONS.error_tolerance_px).all())


def run_bundle_adjustment(
    model: "pycolmap.Reconstruction", refines_focal_length: bool = True, refines_distortion: bool = True
) -> None:
    import pycolmap

    options = pycolmap.BundleAdjustmentOptions(
        refine_focal_length=refines_focal_length, refine_extra_params=refines_distortion
    )
    solver = options.ceres.solver_options
    solver.function_tolerance, solver.max_num_iterations = _OPTIONS.function_tolerance, _OPTIONS.max_iteration_count
    pycolmap.bundle_adjustment(model, options)


def _adopt_cameras_if_acceptable(
    model: "pycolmap.Reconstruction", cameras: Mapping[int, "pycolmap.Camera"], refines_focal_length: bool
) -> None:
    """Run bundle adjustment with `cameras` in place of those ids, and update `model` unless its errors increase.

    The cameras keep their ids, so the model remains consistent with its database.
    """
    images = list(map(model.image, model.reg_image_ids()))
    candidate = _copy_with_cameras(
        model, {image.image_id: cameras.get(image.camera_id, image.camera) for image in images}
    )
    run_bundle_adjustment(candidate, refines_focal_length)
    if not is_merge_acceptable(_compute_median_errors(candidate), _compute_median_errors(model)):
        return
    for image in images:
        adjusted = candidate.image(image.image_id)
        image.camera.params, image.frame.rig_from_world = adjusted.camera.params, adjusted.cam_from_world()
    for candidate_point_id, point_id in enumerate(sorted(model.point3D_ids()), 1):
        if candidate.exists_point3D(candidate_point_id):
            model.point3D(point_id).xyz = candidate.point3D(candidate_point_id).xyz
        else:  # Bundle adjustment deletes points with negative depth.
            model.delete_point3D(point_id)


def merge_similar_cameras(model: "pycolmap.Reconstruction") -> None:
    """Give the cameras without a prior that have similar focal lengths the same intrinsics, if those fit."""
    if representative_ids := _select_representative_cameras(model):
        cameras = {camera_id: model.camera(other_id) for camera_id, other_id in representative_ids.items()}
        _adopt_cameras_if_acceptable(model, cameras, refines_focal_length=True)


def restore_drifted_focal_lengths(model: "pycolmap.Reconstruction", initial_cameras: Sequence[Camera]) -> None:
    """Return focal lengths to their priors, if those fit as well: forward or nadir motion hardly constrains them.

    `initial_cameras` is in the order of the camera ids, which start at 1.
    """
    cameras = {}
    for camera_id in {model.image(image_id).camera_id for image_id in model.reg_image_ids()}:
        prior = initial_cameras[camera_id - 1].to_pycolmap()
        if prior.has_prior_focal_length and prior.is_perspective_pinhole():
            prior.camera_id = camera_id
            if (
                abs(np.log(model.camera(camera_id).mean_focal_length() / prior.mean_focal_length()))
                > _OPTIONS.max_prior_drift
            ):
                cameras[camera_id] = prior
    if cameras:
        _adopt_cameras_if_acceptable(model, cameras, refines_focal_length=False)


def find_zoomed_images(model: "pycolmap.Reconstruction") -> set[int]:
    """Return the ids of the images that share a camera, but fit clearly better with another focal length."""
    cameras, image_ids_by_camera = {}, defaultdict[int, list[int]](list)
    for image in map(model.image, model.reg_image_ids()):
        cameras[image.image_id] = copy.copy(image.camera)
        cameras[image.image_id].camera_id = image.image_id
        if not image.camera.is_spherical():
            image_ids_by_camera[image.camera_id].append(image.image_id)
    # Two images cannot tell a zoom from forward motion.
    if model.num_reg_images() < 3 or not (groups := [ids for ids in image_ids_by_camera.values() if len(ids) > 1]):
        return set()
    separate, zoomed_ids = _copy_with_cameras(model, cameras), set[int]()
    run_bundle_adjustment(separate)
    shared_errors, separate_errors = _compute_median_errors(model), _compute_median_errors(separate)
    for image_ids in groups:
        focal_lengths = np.array([separate.camera(image_id).mean_focal_length() for image_id in image_ids])
        is_zoomed = abs(focal_lengths / np.median(focal_lengths) - 1) > _OPTIONS.min_zoom_deviation
        rows = np.searchsorted(sorted(cameras), image_ids)[is_zoomed]
        if not is_merge_acceptable(shared_errors[rows], separate_errors[rows]):
            zoomed_ids.update(
                np.compress(is_zoomed | (is_zoomed.mean() > _OPTIONS.max_zoomed_ratio), image_ids).tolist()
            )
    return zoomed_ids
