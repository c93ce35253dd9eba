"""Finding the regions that keep their position in a scene's images while the rest moves, as a dashboard does.

Every pixel is a candidate match with zero displacement, which holds if the two images correlate around it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from wamcli.geometry import Size, compute_nominal_side, get_size, make_resize_transform, transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.estimation import compute_pixels_per_unit, compute_sampson_residual
from wamcli.sfm.options import StaticRegionOptions
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.tracks import Observations, find_shared_observations
from wamcli.sfm.view_graph import IndexPair


def _average_windows(values: np.ndarray, options: StaticRegionOptions) -> np.ndarray:
    return cv2.blur(values, (options.window_side, options.window_side))


@dataclass(frozen=True)
class Texture:
    """The local structure of a reduced upright image. All arrays have its (height, width)."""

    bandpass: np.ndarray
    energy: np.ndarray  # the mean square of `bandpass` in each window
    is_valid: np.ndarray  # not masked by the user
    is_textured: np.ndarray
    is_corner: np.ndarray  # A straight edge also correlates with itself after it has moved lengthwise.

    @classmethod
    def from_record(cls, record: ImageRecord, options: StaticRegionOptions) -> Self:
        scale = min(1, options.side / compute_nominal_side(record.metadata.size))
        width, height = (max(1, round(scale * side)) for side in record.metadata.size)
        gray = cv2.cvtColor(record.read_image(options.side).pixels, cv2.COLOR_RGB2GRAY)
        gray = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
        bandpass = cv2.GaussianBlur(gray, (0, 0), 0.7) - cv2.GaussianBlur(gray, (0, 0), 2)
        energy = _average_windows(bandpass * bandpass, options)
        is_valid = np.ones(energy.shape, bool)
        if (mask := record.read_mask()) is not None:
            is_valid = cv2.resize(mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST) > 0
        is_textured = is_valid & (energy > options.min_contrast**2)
        dx, dy = cv2.Sobel(bandpass, -1, 1, 0), cv2.Sobel(bandpass, -1, 0, 1)
        xx, yy, xy = (_average_windows(product, options) for product in (dx * dx, dy * dy, dx * dy))
        is_corner = 4 * (xx * yy - xy * xy) > options.min_isotropy * (xx + yy) ** 2
        return cls(bandpass, energy, is_valid, is_textured, is_textured & is_corner)


def find_static_region(
    texture: Texture, references: Sequence[Texture], options: StaticRegionOptions
) -> np.ndarray | None:
    """Return the mask of the pixels of `texture` that recur in place in `references`, or None if there are none.

    A reference in which nothing has moved is no evidence: the camera stood still.
    """
    votes, voter_count = np.zeros(texture.energy.shape, np.uint8), 0
    for reference in references:
        covariance = _average_windows(texture.bandpass * reference.bandpass, options)
        correlation = covariance / np.sqrt((texture.energy * reference.energy).clip(1e-6))
        has_moved = texture.is_textured & (correlation < options.max_moving_correlation)
        if has_moved.sum() > options.min_moving_ratio * texture.is_textured.sum():
            votes += texture.is_valid & (correlation > options.min_static_correlation)
            voter_count += 1
    is_static = votes >= max(2, options.min_vote_ratio * voter_count)
    component_count, labels = cv2.connectedComponents(is_static.astype(np.uint8))
    corner_counts = np.bincount(labels[is_static & texture.is_corner], minlength=component_count)
    region = (corner_counts >= options.min_corner_pixel_count)[np.asarray(labels, int)]
    if not region.any():
        return None
    # No window that crosses a region's outline correlates, so the region extends that much further.
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (options.window_side + 2, options.window_side + 2))
    return cv2.dilate(region.astype(np.uint8), disk) > 0


def _compute_translation_residuals(matches: Correspondences) -> np.ndarray:
    """Return the Sampson distances from the best pure translation, under which all matches radiate from one epipole."""
    origin = matches.points0.mean(0)
    points0, points1 = matches.points0 - origin, matches.points1 - origin
    lines = np.cross(*(np.c_[points, np.ones(len(points))] for points in (points0, points1)))
    scales = np.array([1, 1, 1 / points0.std()])
    epipole = scales * np.linalg.svd(lines * scales, full_matrices=False)[2][-1]
    return compute_sampson_residual(np.cross(np.eye(3), epipole), points0, points1)


def explains_region(matches: PairMatches, region: np.ndarray, size: Size, options: StaticRegionOptions) -> bool:
    """Return whether scene points in `region` would keep their pixels, given the `matches` of the rest of a pair.

    They do on a distant skyline if the camera only translates, and around the point that an orbiting camera fixates.
    """
    limit = options.max_probe_residual * compute_pixels_per_unit(size)
    if np.quantile(abs(_compute_translation_residuals(matches.control_points)), options.probe_quantile) < limit:
        return True
    points = transform_points(make_resize_transform(get_size(region), size), np.argwhere(region)[::16, ::-1])
    # The motion of the scene vanishes smoothly toward such a point, whereas it ends abruptly at an overlay.
    prediction = matches.predict_points(points, options.probe_radius * compute_nominal_side(size))
    distances = np.linalg.norm(prediction.points - points[prediction.indices], axis=1)
    return bool(
        (distances < options.min_motion * compute_pixels_per_unit(size)).sum() > options.probe_quantile * len(points)
    )


def remove_static_tracks(
    records: Sequence[ImageRecord],
    observations: Sequence[Observations],
    pairs: Iterable[IndexPair],
    options: StaticRegionOptions,
) -> list[Observations]:
    """Remove the tracks that stay in place in one of `pairs` while others move: gaps in an object escape the masks."""
    static_ids = [np.zeros(0, np.int32)]
    for pair in pairs:
        first, second = (observations[image] for image in pair)
        if len(indices := find_shared_observations(first, second)):
            distances = np.linalg.norm(first.points[indices[:, 0]] - second.points[indices[:, 1]], axis=1)
            distances /= compute_pixels_per_unit(records[pair[0]].metadata.size)
            if np.quantile(distances, options.motion_quantile) > options.min_motion:
                static_ids.append(first.track_ids[indices[distances < options.max_static_motion, 0]])
    all_static_ids = np.unique(np.concatenate(static_ids))
    return [part[~np.isin(part.track_ids, all_static_ids, kind="table")] for part in observations]
