"""Track building: the corners of one image are transferred through the view graph, and aligned to its patches."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import cv2
import numpy as np

from wamcli.geometry import (
    Size,
    compute_nominal_side,
    get_size,
    is_inside,
    make_resize_transform,
    sample_nearest,
    transform_points,
)
from wamcli.io.files import compute_digest
from wamcli.io.image_records import ImageRecord
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.estimation import compute_pixels_per_unit
from wamcli.matching.packed_pyramid import BandpassPyramid, GrayPyramid
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.options import TrackBuildingOptions, compute_options_digest
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.point_transfer import align_original_points, to_pixels, transfer_unaligned
from wamcli.sfm.progress import ProgressCallback, ignore_progress
from wamcli.sfm.store import MatchStore
from wamcli.sfm.tracks import Observations, remove_redundant_two_view_tracks
from wamcli.sfm.view_graph import ViewGraph

_CHECKPOINT_DTYPE = np.dtype([("image", "<i4"), ("seed", "<i4"), ("point", "<f4", 2)])  # one row per observation
_ATTEMPTED = -1  # the cost of a prediction that has been aligned, successfully or not


def _compute_tilts(local_affines: np.ndarray) -> np.ndarray:
    """Return the ratio of the two singular values of each of the (n, 2, 2) `local_affines`."""
    half_anisotropy = (local_affines**2).sum((1, 2)) / (2 * abs(np.linalg.det(local_affines)) + 1e-12)
    return half_anisotropy + np.sqrt((half_anisotropy**2 - 1).clip(0))


def _detect_corners(
    pyramid: GrayPyramid, original_size: Size, existing: Sequence[Observations], options: TrackBuildingOptions
) -> np.ndarray:
    """Return (n, 2) corners in original pixels, strongest first, that are not near `existing` observations."""
    level = pyramid.get_level_at(max(1, compute_nominal_side(pyramid.size) / options.detection_side))
    level_size = get_size(level)
    level_from_original = make_resize_transform(original_size, level_size)
    spacing = max(4, round(compute_nominal_side(level_size) / options.seeds_per_side))
    occupied = np.zeros(level.shape, np.uint8)
    for observations in existing:
        points = transform_points(level_from_original, observations.points)
        x, y = points.round().clip(0, np.subtract(level_size, 1)).astype(int).T
        occupied[y, x] = 1
    mask = 1 - cv2.dilate(occupied, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * spacing - 1,) * 2))
    corners = cv2.goodFeaturesToTrack(
        level, 4 * options.max_seed_count, options.min_corner_quality, spacing, mask=mask, blockSize=5
    )
    if corners is None:
        return np.zeros((0, 2))
    return transform_points(np.linalg.inv(level_from_original), corners[:, 0].astype(float))


@dataclass(frozen=True)
class _SeedPredictions:
    """For each of n seeds, the best prediction so far of its position in one image. The arrays are updated in place."""

    costs: np.ndarray  # (n,); infinite without a prediction, or _ATTEMPTED
    points: np.ndarray  # (n, 2)
    local_affines: np.ndarray  # (n, 2, 2), from the seed's image
    source_images: np.ndarray  # (n,), from which the prediction was made
    source_points: np.ndarray  # (n, 2), in that image
    epipolar_residuals: np.ndarray  # (n,) px, of the control point that made the prediction

    @classmethod
    def empty(cls, seed_count: int) -> Self:
        return cls(
            costs=np.full(seed_count, np.inf),
            points=np.empty((seed_count, 2)),
            local_affines=np.empty((seed_count, 2, 2)),
            source_images=np.empty(seed_count, int),
            source_points=np.empty((seed_count, 2)),
            epipolar_residuals=np.empty(seed_count),
        )

    @property
    def pending_seeds(self) -> np.ndarray:
        return np.flatnonzero(np.isfinite(self.costs) & (self.costs != _ATTEMPTED))


class _TrackBuilder:
    """Accumulates the observations of a scene. Images are indices into `records`."""

    def __init__(
        self,
        records: Sequence[ImageRecord],
        graph: ViewGraph,
        store: MatchStore,
        image_cache: ImageCache,
        options: TrackBuildingOptions,
    ) -> None:
        self._records, self._graph, self._options = records, graph, options
        self._store, self._image_cache = store, image_cache
        self._observation_batches: list[list[Observations]] = [[] for _ in records]
        self._track_count = 0

    def _read_pair(self, first: int, second: int) -> PairMatches:
        return self._store.read_pair(self._records[first], self._records[second])

    def _is_valid_position(self, image: int, points: np.ndarray) -> np.ndarray:
        """Return the (n,) mask of the `points` that are inside the image's border and not masked."""
        size, mask = self._records[image].metadata.size, self._image_cache.get_mask(self._records[image])
        inside = is_inside(points, size, self._options.border * compute_pixels_per_unit(size))
        return inside if mask is None else inside & sample_nearest(mask, points)

    def _select_seeds(self, image: int) -> np.ndarray:
        record, options = self._records[image], self._options
        pyramid = self._image_cache.read_gray_pyramid(record)
        corners = _detect_corners(pyramid, record.metadata.size, self._observation_batches[image], options)
        # Corners that no pair can transfer, as in foliage, must not count toward max_seed_count.
        is_transferable, search_radius = np.zeros(len(corners), bool), to_pixels(options.seed_search_radius, record)
        for neighbor in self._graph.neighbors[image]:
            is_transferable[self._read_pair(image, neighbor).predict_points(corners, search_radius).indices] = True
        return corners[is_transferable & self._is_valid_position(image, corners)][: options.max_seed_count]

    def _update_predictions(
        self, source: int, seeds: np.ndarray, matches: Correspondences, target: int, predictions: _SeedPredictions
    ) -> None:
        """Improve the `predictions` in `target` with `matches`, which lead from `seeds` to their points in `source`."""
        rows = np.flatnonzero(predictions.costs[seeds] != _ATTEMPTED)
        if not len(rows):
            return
        search_radius = to_pixels(self._options.point_transfer.search_radius, self._records[source])
        prediction = self._read_pair(source, target).predict_points(matches.points1[rows], search_radius)
        rows, costs = rows[prediction.indices], prediction.distances / search_radius
        is_better = costs < predictions.costs[seeds[rows]]
        rows = rows[is_better]
        improved = seeds[rows]
        predictions.costs[improved] = costs[is_better]
        predictions.points[improved] = prediction.points[is_better]
        predictions.local_affines[improved] = prediction.local_affines[is_better] @ matches.local_affines[rows]
        predictions.source_images[improved] = source
        predictions.source_points[improved] = matches.points1[rows]
        predictions.epipolar_residuals[improved] = prediction.epipolar_residuals[is_better]

    def _satisfies_epipolar_constraint(
        self, image: int, seeds: np.ndarray, points: np.ndarray, predictions: _SeedPredictions
    ) -> np.ndarray:
        """Return the mask of the `points` whose epipolar residual is near zero, or near that of their control point."""
        is_consistent = np.zeros(len(seeds), bool)
        for source in np.unique(predictions.source_images[seeds]).tolist():
            rows = np.flatnonzero(predictions.source_images[seeds] == source)
            source_points = predictions.source_points[seeds[rows]]
            residuals = self._read_pair(source, image).compute_epipolar_residuals(source_points, points[rows])
            errors = np.minimum(abs(residuals), abs(residuals - predictions.epipolar_residuals[seeds[rows]]))
            unit = min(compute_pixels_per_unit(self._records[index].metadata.size) for index in (source, image))
            is_consistent[rows] = errors < self._options.max_epipolar_residual * unit
        return is_consistent

    def _align_predictions(
        self,
        seed_image: int,
        seed_pyramid: BandpassPyramid,
        seed_points: np.ndarray,
        image: int,
        predictions: _SeedPredictions,
    ) -> tuple[np.ndarray, Correspondences]:
        """Align the pending seeds in `image`. Return those that pass every check, and their matches."""
        seeds, options = predictions.pending_seeds, self._options
        predictions.costs[seeds] = _ATTEMPTED
        has_low_tilt = _compute_tilts(predictions.local_affines[seeds]) < options.max_predicted_tilt
        seeds = seeds[has_low_tilt & self._is_valid_position(image, predictions.points[seeds])]
        initial = Correspondences(
            seed_points[seeds], predictions.points[seeds], np.ones(len(seeds)), predictions.local_affines[seeds]
        )
        records = self._records[seed_image], self._records[image]
        pyramids = seed_pyramid, self._image_cache.get_bandpass_pyramid(records[1])
        matches, indices, standard_errors = align_original_points(records, pyramids, initial, options.alignment)
        seeds = seeds[indices]
        is_accepted = (
            (standard_errors < options.max_standard_error)
            & (_compute_tilts(matches.local_affines) < options.max_tilt)
            & self._is_valid_position(image, matches.points1)
            & self._satisfies_epipolar_constraint(image, seeds, matches.points1, predictions)
        )
        return seeds[is_accepted], matches[is_accepted]

    def grow_tracks(self, seed_image: int) -> bytes:
        """Return a checkpoint of the tracks that start in `seed_image` and reach another image, sorted by image."""
        seed_pyramid = self._image_cache.get_bandpass_pyramid(self._records[seed_image])
        seed_points = self._select_seeds(seed_image)
        seed_count = len(seed_points)
        predictions = defaultdict[int, _SeedPredictions](partial(_SeedPredictions.empty, seed_count))
        predictions[seed_image].costs[:] = _ATTEMPTED
        image, seeds = seed_image, np.arange(seed_count)
        matches = Correspondences.from_points(seed_points, seed_points, np.ones(seed_count))
        batches, pending_counts = [], dict[int, int]()
        while True:
            batch = np.empty(len(seeds), _CHECKPOINT_DTYPE)
            batch["image"], batch["seed"], batch["point"] = image, seeds, matches.points1
            batches.append(batch)
            for neighbor in sorted(self._graph.neighbors[image]):
                self._update_predictions(image, seeds, matches, neighbor, predictions[neighbor])
                pending_counts[neighbor] = len(predictions[neighbor].pending_seeds)
            image = max(pending_counts, key=pending_counts.__getitem__)
            if pending_counts.pop(image) < self._options.min_batch_size:
                break
            seeds, matches = self._align_predictions(seed_image, seed_pyramid, seed_points, image, predictions[image])
        rows = np.concatenate(batches)
        rows = rows[np.bincount(rows["seed"], minlength=seed_count)[rows["seed"]] > 1]
        return rows[np.argsort(rows["image"], kind="stable")].tobytes()

    def add_tracks(self, checkpoint: bytes) -> None:
        """Assign new track ids to a result of `grow_tracks`."""
        rows = np.frombuffer(checkpoint, _CHECKPOINT_DTYPE)
        seeds, track_offsets = np.unique(rows["seed"], return_inverse=True)
        images, starts = np.unique(rows["image"], return_index=True)
        for image, start, stop in zip(images, starts, [*starts[1:], len(rows)], strict=False):
            track_ids = (self._track_count + track_offsets[start:stop]).astype(np.int32)
            self._observation_batches[image].append(Observations(track_ids, rows["point"][start:stop].copy()))
        self._track_count += len(seeds)

    def get_observations(self, image: int) -> Observations:
        return Observations.concatenate(self._observation_batches[image])

    def add_unaligned_observations(self, image: int) -> None:
        """Transfer the tracks of the strongest neighbors without alignment, which fails at night, for example."""
        match_counts, target, options = self._graph.neighbors[image], self._records[image], self._options
        sources = sorted(match_counts, key=lambda neighbor: (-match_counts[neighbor], neighbor))
        for source in sources[: options.max_unaligned_source_count]:
            transferred = transfer_unaligned(
                self._records[source], self.get_observations(source), target, self._store, options.point_transfer
            )
            self._observation_batches[image].append(transferred[self._is_valid_position(image, transferred.points)])


def _order_seed_images(graph: ViewGraph) -> list[int]:
    """Traverse the connected images depth first from the best-connected one, so that those in use stay cached."""
    total_counts = [sum(match_counts.values()) for match_counts in graph.neighbors]

    def get_priority(image: int) -> tuple[int, int]:
        return total_counts[image], -image

    stack, visited = sorted(range(len(total_counts)), key=get_priority), dict[int, None]()
    while stack:
        image = stack.pop()
        if image not in visited and total_counts[image]:
            visited[image] = None
            stack += sorted(graph.neighbors[image], key=get_priority)
    return list(visited)


def build_tracks(
    records: Sequence[ImageRecord],
    graph: ViewGraph,
    store: MatchStore,
    image_cache: ImageCache,
    options: TrackBuildingOptions,
    progress: ProgressCallback = ignore_progress,
) -> list[Observations]:
    """Return the observations of each record. `store` has the edges of `graph`, and receives checkpoints."""
    builder, seed_images = _TrackBuilder(records, graph, store, image_cache, options), _order_seed_images(graph)
    # Each seed image has a checkpoint, which is valid while the images, the graph and the options are unchanged.
    inputs = [[record.digest for record in records], graph.edges, compute_options_digest(options)]
    prefix = f"tracks {compute_digest(json.dumps(inputs).encode())} "
    store.delete_blobs("tracks ", except_prefix=prefix)
    with progress("Building tracks") as update:
        for completed_count, image in enumerate(seed_images, 1):
            builder.add_tracks(store.read_or_compute_blob(f"{prefix}{image}", partial(builder.grow_tracks, image)))
            update(completed_count, len(seed_images))
    for image in seed_images:
        if len(builder.get_observations(image)) < options.min_observation_count:
            builder.add_unaligned_observations(image)
    observations = [builder.get_observations(image) for image in range(len(records))]
    radii = [to_pixels(options.point_transfer.search_radius, record) for record in records]
    return remove_redundant_two_view_tracks(observations, options.target_long_track_count, radii)
