"""Reconstruction from RootSIFT features: a source of training labels that is independent of the network's weights."""

import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from wamcli.colmap.model import SparseModel
from wamcli.matching.sift import extract_root_sift, match_by_ratio_test


@dataclass(frozen=True, kw_only=True)
class SiftReconstructionOptions:
    min_match_count: int = 15  # per image pair, after the ratio test
    min_inlier_count: int = 18
    ransac_threshold_px: float = 1.5
    ransac_confidence: float = 0.999
    max_ransac_iterations: int = 2000
    # For each mapping attempt, the initial pair's minimum inlier count and triangulation angle in degrees.
    initial_pair_thresholds: tuple[tuple[int, float], ...] = ((60, 8), (100, 16), (30, 24), (40, 12), (150, 4))
    target_registered_ratio: float = 0.7  # No further attempt is made once this fraction of the images is registered.


_OPTIONS = SiftReconstructionOptions()


def _write_sift_database(path: Path, images: Sequence[np.ndarray], shares_cameras: bool) -> None:
    import pycolmap

    features = [extract_root_sift(image) for image in images]
    camera_ids: dict[object, int] = {}
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        for index, (image, (points, _)) in enumerate(zip(images, features, strict=True)):
            height, width = image.shape
            key = image.shape if shares_cameras else index
            if key not in camera_ids:
                params = [max(width, height), width / 2, height / 2, 0]
                camera = pycolmap.Camera(model="SIMPLE_RADIAL", width=width, height=height, params=params)
                camera_ids[key] = database.write_camera(camera)
            database.write_image(pycolmap.Image(name=str(index), camera_id=camera_ids[key]))
            database.write_keypoints(index + 1, points + 0.5)
        for index0, index1 in itertools.combinations(range(len(images)), 2):
            matches = match_by_ratio_test(features[index0][1], features[index1][1])
            if len(matches) < _OPTIONS.min_match_count:
                continue
            points0, points1 = features[index0][0][matches[:, 0]], features[index1][0][matches[:, 1]]
            fundamental, inliers = cv2.findFundamentalMat(
                points0,
                points1,
                cv2.USAC_DEFAULT,
                _OPTIONS.ransac_threshold_px,
                _OPTIONS.ransac_confidence,
                _OPTIONS.max_ransac_iterations,
            )
            if fundamental is None or inliers.sum() < _OPTIONS.min_inlier_count:
                continue
            geometry = pycolmap.TwoViewGeometry()
            geometry.config = pycolmap.TwoViewGeometryConfiguration.UNCALIBRATED
            geometry.inlier_matches = matches[inliers.ravel() > 0]
            database.write_matches(index0 + 1, index1 + 1, matches)
            database.write_two_view_geometry(index0 + 1, index1 + 1, geometry)


def reconstruct_with_sift(images: Sequence[np.ndarray], shares_cameras: bool) -> list[SparseModel]:
    """Return the models of (height, width) uint8 `images`, largest first. Runs in the COLMAP subprocess.

    Each image is named by its index. With `shares_cameras`, images of equal size use one camera.
    """
    import pycolmap

    common_options = {
        "num_threads": 1,
        "min_model_size": 3,
        "max_num_models": 4,
        "init_num_trials": 30,
        "extract_colors": False,
        "structure_less_registration_fallback": False,  # It is slow, and such images have no 3D points to label.
        "ba_global_frames_ratio": 1.4,
        "ba_global_points_ratio": 1.4,
        "ba_global_max_refinements": 2,
        "ba_global_max_num_iterations": 20,
        "ba_local_max_refinements": 1,
        "ba_local_max_num_iterations": 10,
        "triangulation": {"ignore_two_view_tracks": False},
    }
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        _write_sift_database(work_directory / "database.db", images, shares_cameras)
        best_models: list[pycolmap.Reconstruction] = []
        # Without focal length priors, a poor initial pair often makes mapping fail, so retry with other thresholds.
        for seed, (min_inliers, min_angle) in enumerate(_OPTIONS.initial_pair_thresholds):
            mapper_options = {"init_min_num_inliers": min_inliers, "init_min_tri_angle": min_angle, "max_reg_trials": 2}
            attempt_options = common_options | {"mapper": mapper_options, "random_seed": seed}
            reconstructions = pycolmap.incremental_mapping(
                work_directory / "database.db", work_directory, work_directory, attempt_options
            ).values()
            models = sorted(reconstructions, key=lambda model: -model.num_reg_images())
            if models and (not best_models or models[0].num_reg_images() > best_models[0].num_reg_images()):
                best_models = models
            if best_models and best_models[0].num_reg_images() >= _OPTIONS.target_registered_ratio * len(images):
                break
    return [SparseModel.from_pycolmap(model) for model in best_models]
