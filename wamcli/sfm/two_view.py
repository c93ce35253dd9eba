"""The pairs of a COLMAP database: covisible images, whether or not they were matched, verified on their tracks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from wamcli.io.image_records import ImageRecord
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.estimation import find_inliers, make_unit_transform, run_ransac
from wamcli.matching.results import Geometry
from wamcli.sfm.options import TwoViewOptions
from wamcli.sfm.tracks import Observations, find_shared_observations, rank_by_covisibility
from wamcli.sfm.view_graph import IndexPair, order_pair


@dataclass(frozen=True)
class TwoViewGeometry:
    pair: IndexPair
    matches: np.ndarray  # (n, 2) indices into the observations of the two images
    inliers: np.ndarray  # (n,) bool
    fundamental: Geometry | None  # between the upright original images; None for wide-angle cameras
    homography: Geometry | None  # only if it has nearly as many inliers
    essential: np.ndarray | None = None  # between the rays of COLMAP's cameras, if both are known


def select_covisible_pairs(
    observations: Sequence[Observations], excluded_pairs: Collection[IndexPair], options: TwoViewOptions
) -> list[IndexPair]:
    """Half of an image's pairs are its most covisible ones; the others sample the rest, for wide baselines."""
    pairs, half_count = set[IndexPair](), options.max_pairs_per_image // 2
    track_ids = [image_observations.track_ids for image_observations in observations]
    for image, ranking in enumerate(rank_by_covisibility(track_ids, options.min_shared_track_count)):
        candidates = [pair for candidate in ranking if (pair := order_pair(image, candidate)) not in excluded_pairs]
        nearest, remaining = candidates[:half_count], candidates[half_count:]
        pairs.update(nearest, remaining[:: max(1, -(-len(remaining) // half_count))])
    return sorted(pairs)


def verify_pair(
    pair: IndexPair, records: Sequence[ImageRecord], observations: Sequence[Observations], options: TwoViewOptions
) -> TwoViewGeometry | None:
    """Run RANSAC on the tracks that the two images of `pair` share. Return None if too few are inliers."""
    first, second = (observations[image] for image in pair)
    indices, estimation = find_shared_observations(first, second), options.estimation
    unit_transforms = [make_unit_transform(records[image].metadata.size) for image in pair]
    # PROSAC samples by confidence. It is random, because consecutive tracks are close and make degenerate samples.
    confidence = np.random.default_rng(0).random(len(indices))
    matches = Correspondences.from_points(first.points[indices[:, 0]], second.points[indices[:, 1]], confidence)
    matches = matches.transform(*unit_transforms)
    fundamental = run_ransac("fundamental", matches, estimation)
    homography = run_ransac("homography", matches, estimation)
    inliers = find_inliers(fundamental, matches, estimation, options.threshold_factor)
    homography_inliers = find_inliers(homography, matches, estimation)
    is_planar = homography_inliers.sum() > options.min_planar_ratio * inliers.sum()
    if is_planar:  # A plane does not determine the fundamental matrix, which therefore must not reject matches.
        inliers |= homography_inliers
    if not fundamental.matrix.any():
        fundamental = Geometry("fundamental", np.cross(np.eye(3), [1, 0, 0]) @ homography.matrix)
    if inliers.sum() < options.min_shared_track_count:
        return None
    to_pixels = [np.linalg.inv(transform) for transform in unit_transforms]
    return TwoViewGeometry(
        pair,
        indices,
        inliers,
        fundamental.transform(*to_pixels),
        homography.transform(*to_pixels) if is_planar else None,
    )
