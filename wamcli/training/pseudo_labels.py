"""Pseudo-labels from structure from motion: reconstruct the images of a scene, and drop unreliable models and views."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from wamcli.colmap.cameras import CameraOptions
from wamcli.colmap.model import SparseModel
from wamcli.colmap.pipeline import reconstruct_scene
from wamcli.colmap.reconstruction_inputs import ReconstructionOptions, load_reconstruction_inputs
from wamcli.colmap.sift_model import reconstruct_with_sift
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.matching.matcher import Matcher
from wamcli.training.images import read_training_image
from wamcli.training.labels import SceneLabels


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    min_view_count: int = 4
    max_image_count: int = 300  # per scene, because matching is exhaustive
    min_points_per_view: int = 50
    max_reprojection_error: float = 1.0  # mean of a model, in pixels
    min_focal_length_ratio: float = 0.3  # relative to the image's long side
    max_focal_length_ratio: float = 6
    max_corner_distortion: float = 0.12  # radial displacement at an image corner, relative to its radius


LABEL_OPTIONS = LabelOptions()


def _select_reliable_views(cameras: np.ndarray, visibility: np.ndarray) -> np.ndarray:
    """Return a mask of the views with plausible intrinsics and enough 3D points."""
    options = LABEL_OPTIONS
    focal_lengths, principal_points, radial_distortions = cameras[:, 0], cameras[:, 1:3], cameras[:, 3]
    focal_length_ratios = focal_lengths / (2 * principal_points.max(1))
    corner_distortions = radial_distortions * (principal_points**2).sum(1) / focal_lengths**2
    return (
        (focal_length_ratios > options.min_focal_length_ratio)
        & (focal_length_ratios < options.max_focal_length_ratio)
        & (abs(corner_distortions) < options.max_corner_distortion)
        & (visibility.sum(1) >= options.min_points_per_view)
    )


def _extract_labels(models: Sequence[SparseModel], image_names: Sequence[str]) -> list[SceneLabels]:
    """Convert the models that have a low reprojection error and do not duplicate a larger model, largest first.

    The stem of each image name in a model is an index into `image_names`.
    """
    model_labels: list[SceneLabels] = []
    used_indices: set[int] = set()
    for model in sorted(models, key=lambda model: -len(model.names)):
        image_indices = np.array([int(Path(name).stem) for name in model.names])
        is_duplicate = len(used_indices & set(image_indices)) > len(image_indices) / 2
        if model.reprojection_error > LABEL_OPTIONS.max_reprojection_error or is_duplicate:
            continue
        # COLMAP has the center of the top-left pixel at (0.5, 0.5).
        cameras = np.array([camera.params for camera in model.cameras]) - [0, 0.5, 0.5, 0]
        visibility = np.zeros((len(image_indices), len(model.points)), bool)
        for row, point_indices in zip(visibility, model.point_indices, strict=True):
            row[point_indices] = True
        is_reliable = _select_reliable_views(cameras, visibility)
        if is_reliable.sum() < LABEL_OPTIONS.min_view_count:
            continue
        used_indices |= set(image_indices)
        is_triangulated = visibility[is_reliable].sum(0) >= 2
        model_labels.append(
            SceneLabels(
                tuple(image_names[index] for index in image_indices[is_reliable]),
                cameras[is_reliable],
                model.cam_from_world[is_reliable],
                model.points[is_triangulated],
                visibility[is_reliable][:, is_triangulated],
            )
        )
    return model_labels


def _reconstruct_with_matcher(
    matcher: Matcher, images: Sequence[np.ndarray], is_single_camera: bool, runner: SubprocessRunner
) -> list[SparseModel]:
    camera_options = CameraOptions(sharing="per-folder" if is_single_camera else "per-image")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for index, image in enumerate(images):
            shape_directory = directory / "images" / str(image.shape)
            shape_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(shape_directory / f"{index}.ppm")
        options = ReconstructionOptions(directory, directory, camera_options, mapper="incremental")
        return reconstruct_scene(load_reconstruction_inputs(options, runner), matcher, runner).models


def compute_scene_labels(
    root: Path, image_paths: Sequence[Path], matcher: Matcher | None, runner: SubprocessRunner
) -> list[SceneLabels]:
    """Return the labels of each reliable model, with image names relative to `root`.

    If `matcher` is None, RootSIFT is used. If all images have one size, they are assumed to share a camera.
    """
    if len(image_paths) < LABEL_OPTIONS.min_view_count:
        return []
    images = list(map(read_training_image, image_paths))
    is_single_camera = len({tuple(sorted(image.shape)) for image in images}) == 1
    if matcher:
        models = _reconstruct_with_matcher(matcher, images, is_single_camera, runner)
    else:
        gray_images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
        models = runner.call(reconstruct_with_sift, gray_images, is_single_camera)
    return _extract_labels(models, [path.relative_to(root).as_posix() for path in image_paths])
