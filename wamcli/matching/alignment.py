"""Subpixel refinement of coarse matches, by Lucas-Kanade alignment of affine patches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from wamcli.geometry import compute_nominal_side, get_size, make_resize_transform, transform_points
from wamcli.kernels.threads import parallel_for
from wamcli.matching import lucas_kanade, lucas_kanade_torch
from wamcli.matching.correspondences import Correspondences, select_one_per_cell
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.local_affine import count_support
from wamcli.matching.packed_pyramid import BandpassPyramid, GrayPyramid
from wamcli.matching.stage_options import AlignmentOptions, LocalAffineOptions, PassOptions
from wamcli.network.model import CELL_SIZE

# An aligned match with n agreeing neighbors has the confidence n / (n + 10), and is supported from n = 3.
HALF_CONFIDENCE_SUPPORT, MIN_SUPPORTED_CONFIDENCE = 10, 0.2
_DEFAULT_SAMPLES_PER_SIDE = 640
BandpassPair = tuple[BandpassPyramid, BandpassPyramid]


def score_by_support(matches: Correspondences, sample_spacing: float, options: LocalAffineOptions) -> Correspondences:
    """Set the confidence from the agreeing neighbors, which ranks matches better than the network's confidence."""
    support = count_support(matches, sample_spacing, options)
    return replace(matches, confidence=support / (support + HALF_CONFIDENCE_SUPPORT))


def select_supported(matches: Correspondences) -> Correspondences:
    return matches[matches.confidence > MIN_SUPPORTED_CONFIDENCE]


def select_valid(matches: Correspondences, images: ImagePair) -> Correspondences:
    """Return the matches whose two points are inside their images and not masked."""
    return matches[images[0].is_valid(matches.points0) & images[1].is_valid(matches.points1)]


def is_textured(matches: Correspondences, images: ImagePair, min_contrast: float) -> np.ndarray:
    return images[0].is_textured(matches.points0, min_contrast) & images[1].is_textured(matches.points1, min_contrast)


def compute_default_spacing(images: Sequence[ImagePyramid | BandpassPyramid]) -> float:
    """Return the sample spacing in px for patches that belong to no pass."""
    return max(1.0, min(compute_nominal_side(image.size) for image in images) / _DEFAULT_SAMPLES_PER_SIDE)


def make_patch_axes(scales: np.ndarray, sample_spacing: float) -> np.ndarray:
    """Return (n, 2, 2) sample steps in image 0, for samples `sample_spacing` px apart in the lower-resolution image."""
    return np.eye(2) * (sample_spacing / np.minimum(scales, 1))[:, None, None]


def _snap_to_corners(gray: GrayPyramid, matches: Correspondences, sample_spacing: float) -> Correspondences:
    """Move each first point to the strongest corner of its cell, and the second point by the local affine."""
    response = gray.get_corner_response(sample_spacing)
    level_from_image = make_resize_transform(gray.size, get_size(response))
    radius = max(1, round(CELL_SIZE / 2 * sample_spacing * level_from_image[0, 0]))
    offsets = np.stack(np.meshgrid(*[np.arange(-radius, radius)] * 2), -1).reshape(-1, 2)
    centers = transform_points(level_from_image, matches.points0).round().astype(int)
    x = (centers[:, :1] + offsets[:, 0]).clip(0, response.shape[1] - 1)
    y = (centers[:, 1:] + offsets[:, 1]).clip(0, response.shape[0] - 1)
    rows, best = np.arange(len(matches)), response[y, x].argmax(1)
    points0 = transform_points(np.linalg.inv(level_from_image), np.stack([x[rows, best], y[rows, best]], 1))
    points1 = matches.points1 + np.einsum("nij,nj->ni", matches.local_affines, points0 - matches.points0)
    return replace(matches, points0=points0, points1=points1)


def _run_lucas_kanade(
    pyramids: BandpassPair, matches: Correspondences, axes0: np.ndarray, options: AlignmentOptions
) -> Sequence[np.ndarray]:
    first, second = pyramids
    points1, axes1, quality = matches.points1.copy(), matches.local_affines @ axes0, np.empty((len(matches), 4))
    arrays = matches.points0, axes0, points1, axes1
    if first.device_tensors and second.device_tensors and len(matches):
        tensors = (torch.from_numpy(array).to(first.device_tensors[0]) for array in arrays)
        results = lucas_kanade_torch.align_patches(
            first.device_tensors, second.device_tensors, *tensors, search_radius=options.search_radius
        )
        return [result.cpu().numpy().astype(float) for result in results]
    packed, limits = (
        (first.pixels, first.table, second.pixels, second.table),
        (options.search_radius, options.max_elongation),
    )
    parallel_for(lucas_kanade.align_patches, len(matches), *packed, *arrays, *limits, quality)
    return points1, axes1, quality


def _align_at_spacing(
    pyramids: BandpassPair, matches: Correspondences, sample_spacing: float, options: AlignmentOptions
) -> tuple[Correspondences, np.ndarray]:
    """Return all matches, aligned; and their standard errors in px, which are infinite where alignment failed."""
    scales = matches.scales
    axes0 = make_patch_axes(scales, sample_spacing)
    points1, axes1, quality = _run_lucas_kanade(pyramids, matches, axes0, options)
    correlation, max_variance, min_variance, contrast = quality.T
    local_affines = axes1 / axes0[:, :1, :1]
    is_aligned = (correlation > options.min_correlation) & (max_variance < options.max_elongation * min_variance)
    is_aligned &= (contrast > options.min_contrast) & (
        np.linalg.det(local_affines) > options.min_area_ratio * scales**2
    )
    errors = sample_spacing * lucas_kanade.compute_standard_error(correlation, max_variance)
    return replace(matches, points1=points1, local_affines=local_affines), np.where(is_aligned, errors, np.inf)


def align_points(
    pyramids: BandpassPair,
    matches: Correspondences,
    sample_spacing: float,
    options: AlignmentOptions,
    to_full_resolution: bool = True,
) -> tuple[Correspondences, np.ndarray, np.ndarray]:
    """Align the second points. Return the matches that align, their indices in `matches`, and their standard errors.

    `sample_spacing` and the errors are in px of the image in which the patch is smaller.
    """
    aligned, errors = _align_at_spacing(pyramids, matches, sample_spacing, options)
    indices = np.flatnonzero(errors < options.max_standard_error * sample_spacing)
    points1, local_affines, errors = aligned.points1[indices], aligned.local_affines[indices], errors[indices]
    aligned = replace(matches[indices], points1=points1, local_affines=local_affines)
    while to_full_resolution and sample_spacing > 1.2:
        # Each match takes a finer scale only if the images are sharp enough there to improve it.
        sample_spacing = max(1.0, sample_spacing / 2)
        finer, finer_errors = _align_at_spacing(pyramids, aligned, sample_spacing, replace(options, search_radius=0))
        is_better = finer_errors < options.max_refined_error_ratio * errors
        errors = np.where(is_better, finer_errors, errors)
        aligned = replace(
            aligned,
            points1=np.where(is_better[:, None], finer.points1, aligned.points1),
            local_affines=np.where(is_better[:, None, None], finer.local_affines, aligned.local_affines),
        )
    return aligned, indices, errors


def _split_into_batches(
    points: np.ndarray, indices: np.ndarray, spacing: float, target_count: float
) -> list[np.ndarray]:
    """Return a sparse subset of `indices` and then the rest, if the subset alone could reach `target_count`."""
    if len(indices) <= target_count:
        return [indices]
    sparse = indices[select_one_per_cell(points[indices], spacing)]
    return [sparse, np.setdiff1d(indices, sparse)] if len(sparse) > target_count else [indices]


def align_matches(
    images: ImagePair,
    matches: Correspondences,
    sample_spacings: tuple[float, float],
    options: PassOptions,
    target_count: float = np.inf,
) -> tuple[Correspondences, np.ndarray]:
    """Snap `matches` to corners, align and score them. Return those that align, and their indices in `matches`.

    `sample_spacings` are each image's px per input px. If `target_count` of a sparse subset align, the rest is skipped.
    """
    if not len(matches):
        return matches, np.zeros(0, int)
    pyramids, spacing0 = (images[0].bandpass, images[1].bandpass), sample_spacings[0]
    snapped = _snap_to_corners(images[0].gray, matches, max(1.0, spacing0))
    distinct = select_one_per_cell(snapped.points0, 2 * spacing0)
    aligned, indices = Correspondences.empty(), np.zeros(0, int)
    for batch in _split_into_batches(matches.points0, distinct, options.sparse_spacing * spacing0, target_count):
        if len(aligned) < target_count:
            new_matches, rows, _ = align_points(
                pyramids,
                snapped[batch],
                max(1.0, min(sample_spacings)),
                options.alignment,
                options.align_at_full_resolution,
            )
            aligned, indices = Correspondences.concatenate([aligned, new_matches]), np.r_[indices, batch[rows]]
    return score_by_support(aligned, spacing0, options.local_affine), indices
