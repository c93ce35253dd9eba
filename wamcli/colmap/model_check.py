"""The check that every mapped model must pass. Runs in the COLMAP subprocess.

A low reprojection error proves little: the mapper drops the outliers of a wrong pose, and overfits the intrinsics.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

from wamcli.colmap.calibration import Calibration
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel
from wamcli.colmap.relative_pose import (
    PairPoints,
    compute_epipolar_residuals,
    estimate_relative_pose,
    select_spread_pairs,
    unproject_pair,
)
from wamcli.geometry import compute_direction_error, compute_relative_pose, compute_rotation_error
from wamcli.sfm.view_graph import IndexPair

if TYPE_CHECKING:
    import pycolmap


@dataclass(frozen=True, kw_only=True)
class ModelCheckOptions:
    min_triangulation_angle: float = 1.5  # degrees; only such points fix an image's position.
    min_point_count: int = 15  # that an image observes, among those that the other images fix
    min_retained_ratio: float = 0.1  # of the inliers of an image's pairs, as points of the model
    min_focal_ratio: float = 0.12  # of the long side
    max_focal_ratio: float = 10.0
    max_distortion: float = 0.5  # the relative radial displacement, half a long side from the center
    min_partial_image_count: int = 5  # for a model with at most half of its connected images
    pairs_per_image: int = 6
    threshold: float = 1.5  # units, of the RANSAC for a pair's own relative pose
    # A pair contradicts the model if its own pose differs and fits much better, ...
    min_pose_difference: float = 5.0  # degrees
    max_residual_ratio: float = 2.0  # of the median residuals
    residual_tolerance: float = 0.3  # units
    # ... or if it has parallax, fits as well, and moves another way.
    max_direction_difference: float = 60.0  # degrees
    max_contradicting_ratio: float = 0.5  # of an image's pairs
    min_link_ratio: float = 0.33  # of an agreeing pair's matches to a contradicting one's, between two parts
    max_rejected_ratio: float = 0.5  # of the images, beyond which the whole model is rejected


def is_fragment(image_count: int, component_size: int, options: ModelCheckOptions) -> bool:
    """A few views fit almost any intrinsics, so they are trusted only as the larger part of their connected images."""
    return (
        image_count < min(options.min_partial_image_count, component_size // 2 + 1) or image_count == 2 < component_size
    )


def _describe_implausible_intrinsics(camera: Camera, options: ModelCheckOptions) -> str | None:
    if (colmap_camera := camera.to_pycolmap()).is_spherical():
        return None
    focal_length, long_side = colmap_camera.mean_focal_length(), max(camera.size)
    if not options.min_focal_ratio <= focal_length / long_side <= options.max_focal_ratio:
        return f"its focal length of {focal_length:,.0f} px is implausible"
    if not camera.is_wide_angle:
        direction = np.eye(2)[int(np.argmax(camera.size))]
        point = colmap_camera.img_from_cam(np.r_[direction * long_side / 2 / focal_length, 1][None])[0]
        radius = np.linalg.norm(point - [colmap_camera.principal_point_x, colmap_camera.principal_point_y])
        if not (distortion := abs(2 * radius / long_side - 1)) <= options.max_distortion:
            return f"its lens distortion of {distortion:.0%} is implausible"
    return None


def _make_visibility(model: SparseModel, options: ModelCheckOptions) -> csr_array:
    """Return the (images, points) matrix of the observations of the points with a sufficient triangulation angle."""
    images = np.repeat(np.arange(len(model.names)), list(map(len, model.point_indices)))
    points = np.concatenate(model.point_indices)
    directions = model.points[points] - model.camera_centers[images]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    means = np.zeros_like(model.points)
    np.add.at(means, points, directions)
    cosines = (directions * means[points]).sum(1) / np.linalg.norm(means[points], axis=1)
    is_triangulated = np.zeros(len(model.points), bool)
    is_triangulated[points[cosines < np.cos(np.radians(options.min_triangulation_angle / 2))]] = True
    shape = len(model.names), len(model.points)
    return csr_array((is_triangulated[points].astype(np.int32), (images, points)), shape)


def find_rigid_images(visibility: csr_array, min_point_count: int) -> np.ndarray:
    """Return the mask of the largest set of images that have one scale.

    It grows from a pair by the images that observe `min_point_count` of the points that two of its members observe.
    """
    covisibility = (visibility @ visibility.T).tocoo()
    largest, is_visited = np.zeros((2, visibility.shape[0]), bool)
    for index in np.argsort(-covisibility.data, kind="stable"):
        pair = [covisibility.row[index], covisibility.col[index]]
        if covisibility.data[index] < min_point_count or largest.all():
            break
        if pair[0] == pair[1] or is_visited[pair].all():
            continue
        is_rigid = np.isin(np.arange(len(largest)), pair)
        while (
            added := ~is_rigid & (visibility @ (is_rigid.astype(np.int32) @ visibility > 1) >= min_point_count)
        ).any():
            is_rigid |= added
        is_visited |= is_rigid
        largest = max(largest, is_rigid, key=np.count_nonzero)
    return largest


def _contradicts_model(
    pair: PairPoints,
    poses: np.ndarray,
    model_cameras: Sequence[Camera],
    reference_cameras: Sequence[Camera],
    options: ModelCheckOptions,
) -> bool:
    """Compare the (2, 3, 4) `poses` with the pair's own pose, which is estimated with `reference_cameras`."""
    model_pose = compute_relative_pose(*poses)
    if (own_pose := estimate_relative_pose(pair, reference_cameras, options.threshold)) is None:
        return False
    model_residual = np.median(compute_epipolar_residuals(model_pose, *unproject_pair(pair, model_cameras)))
    own_residual = np.median(compute_epipolar_residuals(own_pose, *unproject_pair(pair, reference_cameras)))
    direction_difference = compute_direction_error(model_pose, own_pose)
    if model_residual > options.max_residual_ratio * own_residual + options.residual_tolerance:
        return max(compute_rotation_error(model_pose, own_pose), direction_difference) > options.min_pose_difference
    fits_as_well = own_residual < model_residual + options.residual_tolerance
    return bool(fits_as_well and not pair.is_planar and direction_difference > options.max_direction_difference)


def find_confirmed_images(
    images: Sequence[int], pairs: Sequence[PairPoints], contradicts: Callable[[PairPoints], bool], min_link_ratio: float
) -> set[int]:
    """Return the largest set of `images` that agreeing pairs connect: a misplaced part is still self-consistent.

    A pair joins two sets only if it has `min_link_ratio` of the matches of each contradicting one between them.
    """
    components, contradicting_pairs = DisjointSet(images), list[PairPoints]()
    for pair in sorted(pairs, key=lambda pair: -pair.match_count):
        if len(roots := {components[image] for image in pair.pair}) == 1:
            continue
        if contradicts(pair):
            contradicting_pairs.append(pair)
        elif not any(
            pair.match_count < min_link_ratio * other.match_count
            and {components[image] for image in other.pair} == roots
            for other in contradicting_pairs
        ):
            components.merge(*pair.pair)
    return max(components.subsets(), key=len)


def _find_contradicted_images(
    model: SparseModel,
    images: Sequence[int],
    pairs: Sequence[PairPoints],
    calibration: Calibration,
    options: ModelCheckOptions,
) -> dict[int, str]:
    """`images` are the scene's indices of the model's images. The result is keyed by the model's indices."""
    rows, initial_cameras = {image: row for row, image in enumerate(images)}, calibration.assignment.image_cameras
    verdicts, causes = dict[IndexPair, bool](), {}

    def contradicts(pair: PairPoints) -> bool:
        if pair.pair not in verdicts:
            pair_rows = [rows[image] for image in pair.pair]
            cameras = references = [model.cameras[row] for row in pair_rows]
            # Separate focal lengths can trade a zoom for forward motion, so the one fitted to all is the reference.
            if cameras[0] != cameras[1] and calibration.fitted_images.issuperset(pair.pair):
                references = [initial_cameras[image] for image in pair.pair]
            verdicts[pair.pair] = _contradicts_model(
                pair, model.cam_from_world[pair_rows], cameras, references, options
            )
        return verdicts[pair.pair]

    pairs_by_image = {image: list[PairPoints]() for image in images}
    for pair in pairs:
        for image in pair.pair:
            pairs_by_image[image].append(pair)
    confirmed_images = find_confirmed_images(images, pairs, contradicts, options.min_link_ratio)
    for image, image_pairs in pairs_by_image.items():
        sample = select_spread_pairs(image_pairs, options.pairs_per_image, strongest_ratio=0.5)
        if (count := sum(map(contradicts, sample))) > options.max_contradicting_ratio * len(sample):
            causes[rows[image]] = f"{count} of its {len(sample)} tested pairs contradict its pose"
        elif image not in confirmed_images:
            causes[rows[image]] = "the pairs that link its part of the model to the rest contradict that model"
    return causes


def _compute_retained_ratios(model: SparseModel, images: Sequence[int], pairs: Sequence[PairPoints]) -> np.ndarray:
    """Return for each image the ratio of its pairs' inliers that are points of the model.

    A wrong pose can satisfy the epipolar constraint of a planar pair, but then triangulates few of its matches.
    """
    rows, counts = {image: row for row, image in enumerate(images)}, np.zeros((len(images), 2))
    for pair in pairs:
        first, second = (rows[image] for image in pair.pair)
        common_points = np.intersect1d(model.point_indices[first], model.point_indices[second], assume_unique=True)
        counts[[first, second]] += len(common_points), pair.match_count
    return counts[:, 0] / counts[:, 1].clip(1)


def find_unreliable_images(
    model: SparseModel,
    images: Sequence[int],
    pairs: Sequence[PairPoints],
    calibration: Calibration,
    options: ModelCheckOptions,
) -> dict[int, str]:
    """Return the cause for each image that fails. `images` index the scene, and `pairs` are among them."""
    causes = _find_contradicted_images(model, images, pairs, calibration, options)
    initial_cameras = calibration.assignment.image_cameras
    for row, camera in enumerate(model.cameras):
        # An extreme lens is accepted if the user has given it.
        is_given_extreme = _describe_implausible_intrinsics(initial_cameras[images[row]], options)
        if not is_given_extreme and (cause := _describe_implausible_intrinsics(camera, options)):
            causes[row] = cause
    is_kept = np.array([row not in causes for row in range(len(images))], np.int32)
    is_rigid = find_rigid_images(
        csr_array(_make_visibility(model, options) * is_kept[:, None]), options.min_point_count
    )
    for row in np.flatnonzero(~is_rigid).tolist():
        causes.setdefault(
            row,
            f"under {options.min_point_count} of its points are triangulated by other images"
            f" at {options.min_triangulation_angle} degrees or more",
        )
    for row, ratio in enumerate(_compute_retained_ratios(model, images, pairs)):
        if ratio < options.min_retained_ratio:
            causes.setdefault(row, f"the model retains only {ratio:.0%} of its verified matches")
    return {images[row]: cause for row, cause in causes.items()}


def remove_unreliable_images(
    model: "pycolmap.Reconstruction", pairs: Sequence[PairPoints], calibration: Calibration, options: ModelCheckOptions
) -> tuple[bool, Mapping[int, str]]:
    """Unregister the images that fail the check. Return whether `model` is usable, and the cause for each failure."""
    sparse_model = SparseModel.from_pycolmap(model)
    indices_by_name = {record.name: index for index, record in enumerate(calibration.assignment.records)}
    images = [indices_by_name[name] for name in sparse_model.names]
    causes = find_unreliable_images(sparse_model, images, pairs, calibration, options)
    if len(causes) > options.max_rejected_ratio * len(images) or len(images) - len(causes) < min(3, len(images)):
        return False, causes
    for image in causes:
        model.deregister_frame(model.image(image + 1).frame_id)
    model.tear_down()  # Drops the unregistered images, which are not written.
    return True, causes
