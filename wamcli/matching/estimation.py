"""RANSAC estimation of a pair's homography or fundamental matrix."""

from dataclasses import replace

import cv2
import numpy as np
import poselib

from wamcli.geometry import Size, compute_nominal_side, transform_points
from wamcli.matching.alignment import is_textured
from wamcli.matching.correspondences import Correspondences, select_one_per_cell
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.overlay import is_overlay
from wamcli.matching.results import Geometry, GeometryKind, Rejection, TwoViewEstimate
from wamcli.matching.stage_options import EstimationOptions, RefinementOptions

UNIT_SIDE = 1000  # A unit is a pixel of an image with this nominal side, or the image's own pixel if it is smaller.
_COVERAGE_CELLS_PER_SIDE = 20
_MAX_OVERLAY_COUNT = 2


def compute_pixels_per_unit(size: Size) -> float:
    return max(1, compute_nominal_side(size) / UNIT_SIDE)


def make_unit_transform(size: Size) -> np.ndarray:
    """Return the 3x3 transform from the pixels of an image of `size` to units."""
    return np.diag([1 / compute_pixels_per_unit(size), 1 / compute_pixels_per_unit(size), 1])


def count_occupied_cells(points: np.ndarray, size: Size) -> int:
    """Count the cells that contain a point, of a grid of about 400 squares over the image."""
    return len(select_one_per_cell(points, np.sqrt(size[0] * size[1]) / _COVERAGE_CELLS_PER_SIDE))


def compute_sampson_residual(fundamental: np.ndarray, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
    """Return the (n,) Sampson distances, signed by the side of the epipolar line."""
    lines1 = points0 @ fundamental[:, :2].T + fundamental[:, 2]
    lines0 = points1 @ fundamental[:2] + fundamental[2]
    gradient_norm = np.sqrt((lines1[:, :2] ** 2).sum(1) + (lines0[:, :2] ** 2).sum(1))
    return ((lines1[:, :2] * points1).sum(1) + lines1[:, 2]) / gradient_norm


def _compute_transfer_error(homography: np.ndarray, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
    """The smaller of the two directions' errors, so that a change of scale does not tighten the threshold."""
    forward = np.linalg.norm(transform_points(homography, points0) - points1, axis=1)
    backward = np.linalg.norm(transform_points(np.linalg.pinv(homography), points1) - points0, axis=1)
    return np.minimum(forward, backward)


def run_ransac(kind: GeometryKind, matches: Correspondences, options: EstimationOptions) -> Geometry:
    """Estimate a geometry by PoseLib's PROSAC, from `matches` in units, ordered by their confidence."""
    solve, max_iterations, max_match_count = (
        (poselib.estimate_homography, options.max_homography_iterations, options.max_homography_matches)
        if kind == "homography"
        else (poselib.estimate_fundamental, options.max_fundamental_iterations, options.max_fundamental_matches)
    )
    subsample = matches[np.argsort(-matches.confidence, kind="stable")[:: -(-len(matches) // max_match_count)]]
    ransac_options = {
        "max_epipolar_error": options.epipolar_threshold,
        "max_reproj_error": options.homography_threshold,
        "min_iterations": 50,
        "max_iterations": max_iterations,
        "dyn_num_trials_mult": 1.0,
        "progressive_sampling": True,
        "max_prosac_iterations": max_iterations // 2,
    }
    matrix = solve(subsample.points0, subsample.points1, ransac_options, {"max_iterations": 15})[0]
    return Geometry(kind, np.nan_to_num(matrix, posinf=0, neginf=0))


def find_inliers(
    geometry: Geometry, matches: Correspondences, options: EstimationOptions, threshold_factor: float = 1
) -> np.ndarray:
    """Return the (n,) inlier mask of `matches` in units, at `threshold_factor` times the threshold."""
    points = matches.points0, matches.points1
    with np.errstate(all="ignore"):
        if geometry.kind == "homography":
            return _compute_transfer_error(geometry.matrix, *points) < threshold_factor * options.homography_threshold
        return abs(compute_sampson_residual(geometry.matrix, *points)) < threshold_factor * options.epipolar_threshold


def _is_near_overlay(points: np.ndarray, overlay_points: np.ndarray, size: Size) -> np.ndarray:
    """The matches near an overlay are biased by it, even if they are not its inliers."""
    radius = compute_nominal_side(size) / _COVERAGE_CELLS_PER_SIDE
    return np.array([(abs(overlay_points - point).max(1) < radius).any() for point in points])


def estimate_two_view_geometry(
    matches: Correspondences, images: ImagePair, options: EstimationOptions
) -> TwoViewEstimate:
    """Fit a homography and a fundamental matrix to the valid matches, and select one.

    The result is rejected only if no geometry was found; `verification` tests its significance.
    """
    unit_transforms = [make_unit_transform(image.size) for image in images]
    in_units, valid_mask = matches.transform(*unit_transforms), is_textured(matches, images, options.min_contrast)
    overlay_count = 0  # of matches
    for _ in range(_MAX_OVERLAY_COUNT + 1):
        if valid_mask.sum() < options.min_match_count:
            rejection = Rejection.TOO_FEW_MATCHES if len(matches) < options.min_match_count else Rejection.TEXTURELESS
            return TwoViewEstimate.empty(
                len(matches), Rejection.TOO_FEW_INLIERS if overlay_count else rejection, overlay_count
            )
        homography = run_ransac("homography", in_units[valid_mask], options)
        is_planar = find_inliers(homography, in_units, options) & valid_mask
        if is_planar.sum() < options.min_match_count or not is_overlay(images, matches[is_planar], options.overlay):
            break
        overlay_count += int(is_planar.sum())
        valid_mask &= ~is_planar & ~_is_near_overlay(matches.points0, matches.points0[is_planar], images[0].size)
    else:
        return TwoViewEstimate.empty(len(matches), Rejection.TOO_FEW_INLIERS, overlay_count)
    fundamental = run_ransac("fundamental", in_units[valid_mask], options)
    epipolar_count = (find_inliers(fundamental, in_units, options) & valid_mask).sum()
    geometry = homography if is_planar.sum() >= options.min_planar_ratio * epipolar_count else fundamental
    inliers = find_inliers(geometry, in_units, options)
    if not inliers.any():
        return TwoViewEstimate.empty(len(matches), Rejection.TOO_FEW_INLIERS, overlay_count)
    geometry = geometry.transform(*map(np.linalg.inv, unit_transforms))
    return TwoViewEstimate(geometry, inliers, valid_mask, rejection=None, overlay_match_count=overlay_count)


def refine_estimate(
    matches: Correspondences, estimate: TwoViewEstimate, images: ImagePair, options: RefinementOptions
) -> TwoViewEstimate:
    """Return the geometry to report for a verified pair, whose inliers include the matches off a dominant plane.

    Those few matches determine the pose. The fast estimate of each pass often loses them: to a homography, or to a
    fundamental matrix that the plane alone supports. OpenCV's USAC tests its samples for that degeneracy.
    """
    if not estimate.is_verified or not estimate.geometry:
        return estimate
    unit_transforms = [make_unit_transform(image.size) for image in images]
    in_units = matches.transform(*unit_transforms)
    valid = in_units[estimate.valid_mask]
    matrix, _ = cv2.findFundamentalMat(
        valid.points0,
        valid.points1,
        cv2.USAC_ACCURATE,
        options.fit_threshold,
        options.confidence,
        options.max_iterations,
    )
    if matrix is None:
        return estimate
    fundamental = Geometry("fundamental", matrix[:3])
    inliers = find_inliers(fundamental, in_units, options.estimation)
    added_count = (inliers & ~estimate.inliers & estimate.valid_mask).sum()
    is_planar = estimate.geometry.kind == "homography" and added_count < options.min_off_plane_ratio * inliers.sum()
    if is_planar or inliers.sum() < options.min_inlier_ratio * estimate.inliers.sum():
        return estimate
    return replace(estimate, geometry=fundamental.transform(*map(np.linalg.inv, unit_transforms)), inliers=inliers)
