"""One run of COLMAP's incremental or global mapper, and the check of its models. Runs in the COLMAP subprocess."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from wamcli.colmap.calibration import Calibration
from wamcli.colmap.cameras import CameraAssignment
from wamcli.colmap.model import SparseModel
from wamcli.colmap.model_check import ModelCheckOptions, is_fragment, remove_unreliable_images
from wamcli.colmap.model_writing import translate_write_errors, write_reconstruction
from wamcli.colmap.pure_rotation import PureRotationOptions, is_pure_rotation
from wamcli.colmap.relative_pose import PairPoints, estimate_relative_pose, select_spread_pairs
from wamcli.colmap.shared_intrinsics import (
    find_zoomed_images,
    merge_similar_cameras,
    restore_drifted_focal_lengths,
    run_bundle_adjustment,
)
from wamcli.geometry import compute_nominal_side
from wamcli.io.image_records import ImageRecord
from wamcli.sfm.view_graph import find_components

if TYPE_CHECKING:
    import pycolmap

MapperName = Literal["incremental", "global"]
MapperChoice = Literal["auto", "incremental", "global"]
PURE_ROTATION_CAUSE = "its pairs are a pure rotation"


@dataclass(frozen=True)
class MappingOptions:
    mapper: MapperChoice = "auto"
    fixed_images: frozenset[int] = frozenset()  # the indices of the images whose intrinsics are constant
    tests_sharing: bool = False  # whether cameras may be separated or merged by their fitted focal lengths
    _: KW_ONLY
    reference_side_px: int = 1600  # The error thresholds are scaled up for images with a larger nominal side.
    max_reprojection_error_px: float = 4  # for initialization, triangulation and filtering
    max_registration_error_px: float = 12  # the inlier threshold of PnP
    global_track_count: int = 300  # for each image, in global positioning; retriangulation then restores all tracks.
    motion_pair_count: int = 30  # the pairs from which the mapper is selected
    min_forward_cosine: float = 0.9  # between the baseline and the optical axis
    max_forward_pair_ratio: float = 0.5  # The incremental mapper does not start from such a pair.
    max_missing_ratio: float = 0.02  # With more images missing, the alternatives are tried.
    pure_rotation: PureRotationOptions = PureRotationOptions()  # noqa: RUF009
    model_check: ModelCheckOptions = ModelCheckOptions()  # noqa: RUF009


@dataclass(frozen=True)
class MappingAttempt:
    """The result of one mapper with one assignment of cameras. Images are indices into `assignment.records`."""

    mapper: MapperName
    assignment: CameraAssignment
    model_directories: list[Path]
    models: list[SparseModel]  # those that passed the check, largest first
    rejections: dict[int, str]  # the cause for each image that was registered and failed the check
    zoomed_images: set[int]  # those whose focal length is not their shared camera's; there are then no models.


def rank_mappers(
    pairs: Sequence[PairPoints], assignment: CameraAssignment, options: MappingOptions
) -> list[MapperName]:
    """Return both mappers in the order to try them."""
    # Between two cameras whose focal lengths are guessed, a zoom would pass for forward motion.
    cameras, indices = assignment.image_cameras, assignment.camera_indices
    calibrated_pairs = [
        pair
        for pair in pairs
        if indices[pair.pair[0]] == indices[pair.pair[1]] or all(cameras[i].has_prior_focal_length for i in pair.pair)
    ]
    sample, forward_count = select_spread_pairs(calibrated_pairs, options.motion_pair_count), 0
    for pair in sample:
        pose = estimate_relative_pose(pair, [cameras[image] for image in pair.pair], options.model_check.threshold)
        forward_count += pose is not None and abs(pose[2, 3]) > options.min_forward_cosine * np.linalg.norm(pose[:, 3])
    is_forward = 2 * len(calibrated_pairs) > len(pairs) and forward_count > options.max_forward_pair_ratio * len(sample)
    return ["global", "incremental"] if is_forward else ["incremental", "global"]


def _make_colmap_options(
    records: Sequence[ImageRecord], mapper: MapperName, fixed_cameras: set[int], options: MappingOptions
) -> dict[str, Any]:
    common_options = {"random_seed": 0, "min_model_size": 2, "image_names": [record.name for record in records]}
    if mapper == "global":
        refinement_options = dict.fromkeys(("refine_focal_length", "refine_extra_params"), not fixed_cameras)
        return common_options | {
            "mapper": {
                "bundle_adjustment": refinement_options,
                "track_required_tracks_per_view": options.global_track_count,
            }
        }
    median_side = float(np.median([compute_nominal_side(record.metadata.size) for record in records]))
    scale = max(1, median_side / options.reference_side_px)
    max_reprojection_error = options.max_reprojection_error_px * scale
    return common_options | {
        "extract_colors": False,
        "constant_cameras": fixed_cameras,
        # Long, precise tracks leave little drift, so global bundle adjustment runs less often than by default.
        "ba_global_frames_ratio": 1.3,
        "ba_global_points_ratio": 1.3,
        "ba_global_max_refinements": 2,
        "ba_global_function_tolerance": 1e-5,
        "ba_local_function_tolerance": 1e-3,
        "ba_local_max_refinements": 1,
        "mapper": {
            "init_max_error": max_reprojection_error,
            "abs_pose_max_error": options.max_registration_error_px * scale,
            "filter_max_reproj_error": max_reprojection_error,
        },
        "triangulation": {
            "merge_max_reproj_error": max_reprojection_error,
            "complete_max_reproj_error": max_reprojection_error,
            "ignore_two_view_tracks": False,
        },
    }


def _calibrate_view_graph(database_path: Path, calibration: Calibration) -> None:
    """Estimate the unknown focal lengths, and from them the relative poses with which the global mapper starts."""
    import pycolmap

    assignment = calibration.assignment
    # COLMAP's estimate is arbitrary if the optical axes meet, as around an object, so our fitted ones count as priors.
    known_indices = {assignment.camera_indices[image] for image in calibration.fitted_images}
    known_indices.update(index for index, camera in enumerate(assignment.cameras) if camera.has_prior_focal_length)

    def write_known_cameras() -> None:
        with pycolmap.Database.open(database_path) as database:
            for index in known_indices:
                camera = assignment.cameras[index].to_pycolmap()
                camera.camera_id, camera.has_prior_focal_length = index + 1, True
                database.update_camera(camera)

    write_known_cameras()
    pycolmap.calibrate_view_graph(database_path, {"random_seed": 0})
    write_known_cameras()  # That call sets even a prior's fx and fy to their mean.


def _run_mapper(
    directory: Path, images: Sequence[int], calibration: Calibration, mapper: MapperName, options: MappingOptions
) -> list["pycolmap.Reconstruction"]:
    """Return the models of `images`, largest first."""
    import pycolmap

    assignment = calibration.assignment
    database_path, records = directory / "database.db", [assignment.records[image] for image in images]
    fixed_cameras = {assignment.camera_indices[image] + 1 for image in options.fixed_images}
    colmap_options = _make_colmap_options(records, mapper, fixed_cameras, options)
    with translate_write_errors(directory):
        if mapper == "global":
            _calibrate_view_graph(database_path, calibration)
        run_mapper = pycolmap.global_mapping if mapper == "global" else pycolmap.incremental_mapping
        models = run_mapper(database_path, directory, directory / "unchecked", colmap_options).values()
    for camera in (model.camera(camera_id) for model in models for camera_id in model.cameras):
        camera.has_prior_focal_length = assignment.cameras[camera.camera_id - 1].has_prior_focal_length
    return sorted((model for model in models if model.num_points3D()), key=lambda model: -model.num_reg_images())


def map_database(
    directory: Path, pairs: Sequence[PairPoints], calibration: Calibration, mapper: MapperName, options: MappingOptions
) -> MappingAttempt:
    """Map the images of `pairs` from `directory`/database.db, which is modified, and write the valid models there."""
    assignment, models, rejections = calibration.assignment, list[SparseModel](), dict[int, str]()
    registered_images, zoomed_images = set[int](), set[int]()
    paired_images = sorted({image for pair in pairs for image in pair.pair})
    components = find_components(len(assignment.records), (pair.pair for pair in pairs))
    component_sizes = {image: len(component) for component in components for image in component}
    for model in _run_mapper(directory, paired_images, calibration, mapper, options):
        images = {image_id - 1 for image_id in model.reg_image_ids()}
        if 2 * len(images - registered_images) <= len(images):  # The incremental mapper's models may overlap.
            continue
        if is_fragment(len(images), component_sizes[min(images)], options.model_check):
            rejections |= dict.fromkeys(images, f"it is in a fragment of {len(images)} images, too few to verify")
            continue
        model_pairs = [pair for pair in pairs if images.issuperset(pair.pair)]
        if is_pure_rotation(model_pairs, assignment.image_cameras, options.pure_rotation):
            rejections |= dict.fromkeys(images, PURE_ROTATION_CAUSE)
            continue
        if options.tests_sharing:
            zoomed_images |= {image_id - 1 for image_id in find_zoomed_images(model)}
        if zoomed_images:
            continue
        is_usable, causes = remove_unreliable_images(model, model_pairs, calibration, options.model_check)
        rejections |= causes
        if not is_usable:
            continue
        if causes:
            run_bundle_adjustment(model, not options.fixed_images, not options.fixed_images)
        if not options.fixed_images:
            restore_drifted_focal_lengths(model, assignment.cameras)
        if options.tests_sharing:
            merge_similar_cameras(model)
        model.update_point_3d_errors()
        (model_directory := directory / str(len(models))).mkdir()
        write_reconstruction(model, model_directory)
        models.append(SparseModel.from_pycolmap(model))
        registered_images |= images.difference(causes)
    if zoomed_images:
        return MappingAttempt(mapper, assignment, [], [], {}, zoomed_images)
    order = sorted(range(len(models)), key=lambda index: -len(models[index].names))
    rejections = {image: cause for image, cause in rejections.items() if image not in registered_images}
    directories = [directory / str(index) for index in order]
    return MappingAttempt(mapper, assignment, directories, [models[index] for index in order], rejections, set())
