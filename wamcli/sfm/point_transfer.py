"""Transferring observations from one image to another, through the control points of their pair."""

from collections.abc import Sequence

import numpy as np

from wamcli.geometry import compute_nominal_side, is_inside, make_resize_transform
from wamcli.io.image_records import ImageRecord
from wamcli.matching.alignment import align_points, compute_default_spacing
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.estimation import compute_pixels_per_unit
from wamcli.matching.packed_pyramid import BandpassPyramid
from wamcli.matching.stage_options import AlignmentOptions
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.options import PointTransferOptions
from wamcli.sfm.store import MatchStore
from wamcli.sfm.tracks import Observations


def to_pixels(side_ratio: float, record: ImageRecord) -> float:
    """Convert a ratio of the image's nominal side to a distance in its original pixels."""
    return side_ratio * compute_nominal_side(record.metadata.size)


def align_original_points(
    records: tuple[ImageRecord, ImageRecord],
    pyramids: tuple[BandpassPyramid, BandpassPyramid],
    matches: Correspondences,
    options: AlignmentOptions,
) -> tuple[Correspondences, np.ndarray, np.ndarray]:
    """Apply `align_points` to `matches` in original pixels.

    Return the aligned matches, their indices into `matches`, and their standard errors in the units of image 1.
    """
    transforms = [
        make_resize_transform(record.metadata.size, pyramid.size)
        for record, pyramid in zip(records, pyramids, strict=True)
    ]
    aligned, indices, standard_errors = align_points(
        pyramids, matches.transform(*transforms), compute_default_spacing(pyramids), options
    )
    standard_errors = standard_errors * aligned.scales.clip(1) / compute_pixels_per_unit(pyramids[1].size)
    return aligned.transform(*map(np.linalg.inv, transforms)), indices, standard_errors


def transfer_unaligned(
    source: ImageRecord,
    observations: Observations,
    target: ImageRecord,
    store: MatchStore,
    options: PointTransferOptions,
) -> Observations:
    """Transfer the `observations` of `source` by the nearest control points alone, for patches that do not align."""
    prediction = store.read_pair(source, target).predict_points(
        observations.points.astype(float),
        to_pixels(options.unaligned_search_radius, source),
        options.unaligned_neighbor_count,
    )
    transferred = Observations(observations.track_ids[prediction.indices], prediction.points.astype(np.float32))
    return transferred[is_inside(prediction.points, target.metadata.size)]


def transfer_aligned(
    sources: Sequence[tuple[ImageRecord, Observations]],
    target: ImageRecord,
    store: MatchStore,
    image_cache: ImageCache,
    options: PointTransferOptions,
) -> Observations:
    """Return the observations that align in `target`. A track is tried from each source, by descending match count."""
    transferred, target_pyramid = Observations.empty(), image_cache.get_bandpass_pyramid(target)
    for source, observations in sorted(sources, key=lambda item: -len(store.read_pair(item[0], target))):
        pending = observations[~np.isin(observations.track_ids, transferred.track_ids)]
        search_radius = to_pixels(options.search_radius, source)
        prediction = store.read_pair(source, target).predict_points(pending.points.astype(float), search_radius)
        pending = pending[prediction.indices]
        initial = Correspondences(
            pending.points.astype(float), prediction.points, np.ones(len(pending)), prediction.local_affines
        )
        pyramids = image_cache.get_bandpass_pyramid(source), target_pyramid
        aligned, indices, _ = align_original_points((source, target), pyramids, initial, options.alignment)
        new_observations = Observations(pending.track_ids[indices], aligned.points1.astype(np.float32))
        transferred = Observations.concatenate([transferred, new_observations])
    return transferred
