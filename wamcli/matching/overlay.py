"""Distinguishing a shared caption, logo or watermark from a shared scene."""

import cv2
import numpy as np

from wamcli.geometry import compute_nominal_side, is_inside, make_affine, make_pixel_grid, transform_points
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.stage_options import OverlayOptions
from wamcli.matching.views import make_full_view


def _compute_highpass(pixels: np.ndarray) -> np.ndarray:
    """Return the high frequencies of an RGB image, with their local contrast normalized."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    highpass = gray - cv2.GaussianBlur(gray, (0, 0), 2)
    return highpass / np.sqrt(cv2.GaussianBlur(highpass * highpass, (0, 0), 4) + 4)


def _remove_outliers(matches: Correspondences, tolerance: float) -> Correspondences:
    """A line of text does not constrain a homography, which then also fits a few chance matches elsewhere."""
    offsets = matches.points1 - matches.points0 @ np.median(matches.local_affines, axis=0).T
    is_inlier = np.linalg.norm(offsets - np.median(offsets, axis=0), axis=1) < tolerance
    return matches[is_inlier] if is_inlier.mean() > 0.6 else matches


def _has_different_background(
    images: ImagePair, points0: np.ndarray, first_from_second: np.ndarray, margin: float, options: OverlayOptions
) -> bool:
    """Return whether the registered images are textured but uncorrelated away from `points0`. `margin` is in px."""
    view = make_full_view(images[0].size, options.side / compute_nominal_side(images[0].size) * np.eye(2))
    transforms = view.view_from_image, view.view_from_image @ first_from_second
    points1 = transform_points(np.linalg.inv(transforms[1]), make_pixel_grid(view.size))
    is_shared = is_inside(points1, images[1].size, margin)
    match_mask = np.zeros(is_shared.shape, np.uint8)
    x, y = transform_points(view.view_from_image, points0).clip(0, np.subtract(view.size, 1)).astype(int).T
    match_mask[y, x] = 1
    is_background = is_shared & (cv2.dilate(match_mask, np.ones((25, 25), np.uint8)) == 0)
    if is_background.sum() < 0.5 * is_shared.sum() or not is_background.any():
        return False
    first, second = (
        _compute_highpass(image.render(transform, view.size))[is_background]
        for image, transform in zip(images, transforms, strict=True)
    )
    energies = (first * first).mean(), (second * second).mean()
    max_covariance = options.max_background_correlation * np.sqrt(np.prod(energies))
    return bool(min(energies) > 0.1 and (first * second).mean() < max_covariance)


def is_overlay(images: ImagePair, planar_matches: Correspondences, options: OverlayOptions) -> bool:
    """Return whether a homography's inliers are upright, at one position in both images, on different backgrounds."""
    scale = options.side / compute_nominal_side(images[0].size)
    matches = _remove_outliers(planar_matches, 0.03 * compute_nominal_side(images[1].size))
    points0, points1 = matches.points0, matches.points1
    center0, center1 = points0.mean(0), points1.mean(0)
    axis_scales = ((points0 - center0) * (points1 - center1)).sum(0) / (((points0 - center0) ** 2).sum(0) + 1e-9)
    offset_ratio = abs(center0 / images[0].size - center1 / images[1].size).max()
    if axis_scales.min() < 0.1 or offset_ratio > options.max_offset_ratio:
        return False
    first_from_second = make_affine(np.diag(1 / axis_scales), center1, center0)
    width, height = np.diff(np.quantile(points0, [0.1, 0.9], axis=0), axis=0)[0]
    is_text_line = height < min(width / 3, 0.12 * images[0].size[1])
    residual = scale * np.median(np.linalg.norm(transform_points(first_from_second, points1) - points0, axis=1))
    if residual > (options.text_line_tolerance if is_text_line else options.tolerance):
        return False
    return _has_different_background(images, points0, first_from_second, 4 * axis_scales.max() / scale, options)
