"""Localizing one query in a map: retrieval, matching, transfer of the map's observations, and PnP."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wamcli.colmap.absolute_pose import estimate_absolute_pose
from wamcli.colmap.cameras import Camera, is_majority_mirrored, make_colmap_transform
from wamcli.colmap.model import compute_camera_centers
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.geometry import transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.localization.datasets import Query
from wamcli.localization.options import DEFAULT_LOCALIZATION_OPTIONS, LocalizationOptions
from wamcli.localization.point_map import PointMap
from wamcli.localization.pose_verification import PoseHypothesis, PoseVerifier, describe_weak_support
from wamcli.localization.query_cameras import CameraCandidate, QueryCameras
from wamcli.matching.estimation import compute_pixels_per_unit
from wamcli.sfm.executors import Executor
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.point_transfer import transfer_aligned, transfer_unaligned
from wamcli.sfm.progress import ProgressCallback, ignore_progress
from wamcli.sfm.retrieval import retrieve_images
from wamcli.sfm.scene_matching import match_missing_pairs
from wamcli.sfm.store import MatchStore
from wamcli.sfm.tracks import Observations


@dataclass(frozen=True)
class Localization:
    """The pose of a query, or the reason that it has none."""

    name: str
    cam_from_world: np.ndarray | None = None  # (3, 4), for the image in pre-EXIF coordinates
    camera: Camera | None = None
    failure: str | None = None
    retrieved: list[str] = field(default_factory=list)  # the map images that were matched with it, in rank order
    observations: Observations = field(default_factory=Observations.empty)  # the PnP inliers, in upright pixels

    @property
    def localized(self) -> bool:
        return self.cam_from_world is not None

    @property
    def inliers(self) -> int:
        return len(self.observations)

    @property
    def centre(self) -> np.ndarray | None:
        """The (3,) camera center in world coordinates."""
        return None if self.cam_from_world is None else compute_camera_centers(self.cam_from_world)


class QueryLocalizer:
    """Localizes queries in `point_map`. A ranking is a sequence of indices into the map's images."""

    def __init__(
        self,
        point_map: PointMap,
        store: MatchStore,
        image_cache: ImageCache,
        executor: Executor,
        colmap_runner: SubprocessRunner,
        options: LocalizationOptions = DEFAULT_LOCALIZATION_OPTIONS,
    ) -> None:
        self._map, self._map_records, self._options = point_map, point_map.index.records, options
        self._store, self._image_cache, self._executor = store, image_cache, executor
        self._colmap_runner = colmap_runner
        self._query_cameras = QueryCameras(self._map_records, point_map.model.cameras, colmap_runner)
        self._verifier = PoseVerifier(point_map, colmap_runner, options)
        self._is_map_mirrored = is_majority_mirrored(self._map_records)

    def _rank_map_images(self, record: ImageRecord, given_ranking: Sequence[int] | None) -> list[int]:
        if given_ranking is not None:
            return list(dict.fromkeys(given_ranking))
        ranking = retrieve_images(self._map.index, record, self._options.shortlist_size, self._store, self._image_cache)
        return ranking[: self._options.max_attempted_pair_count]

    def _match_ranked_images(self, record: ImageRecord, ranking: Sequence[int]) -> dict[int, int]:
        """Match in rank order until enough pairs are verified. Return the match count of each attempted map image."""
        match_counts: dict[int, int] = {}
        while len(match_counts) < len(ranking):
            missing_count = self._options.target_verified_pair_count - sum(map(bool, match_counts.values()))
            if missing_count <= 0:
                break
            images = ranking[len(match_counts) : len(match_counts) + max(2, missing_count)]
            pairs = [(self._map_records[image], record) for image in images]
            match_counts.update(zip(images, match_missing_pairs(pairs, self._store, self._executor), strict=True))
        return match_counts

    def prefetch_matches(
        self,
        queries: Sequence[Query],
        given_rankings: Mapping[str, Sequence[int]],
        progress: ProgressCallback = ignore_progress,
    ) -> dict[str, list[int]]:
        """Match the first pairs of all `queries` in one batch, which keeps a cluster busy. Return rankings by name."""
        rankings, pairs, completed_counts = {}, [], itertools.count(1)
        with progress("Retrieving") as update:
            for completed_count, record in enumerate(map(self._query_cameras.mark_record, queries)):
                update(completed_count, len(queries))
                rankings[record.name] = self._rank_map_images(record, given_rankings.get(record.name))
                first_images = rankings[record.name][: self._options.target_verified_pair_count]
                pairs += [(self._map_records[image], record) for image in first_images]
        pairs = [pair for pair in pairs if not self._store.has_pair(*pair)]
        with progress("Matching queries") as update:
            match_missing_pairs(pairs, self._store, self._executor, lambda: update(next(completed_counts), len(pairs)))
        return rankings

    def _solve_pnp(
        self, record: ImageRecord, candidate: CameraCandidate, observations: Observations, tolerance: float
    ) -> Localization:
        """Solve PnP with an inlier `tolerance` in units, and accept the pose only if its inliers support it."""
        metadata, options = record.metadata, self._options
        failed = Localization(record.name, failure="too few map points agree on a pose")
        if len(observations) < options.min_inlier_count:
            return failed
        pose = self._colmap_runner.call(
            estimate_absolute_pose,
            transform_points(make_colmap_transform(metadata), observations.points),
            self._map.model.points[observations.track_ids],
            candidate.camera,
            tolerance * compute_pixels_per_unit(metadata.size),
            refine=not candidate.is_calibrated,
        )
        if pose is None:
            return failed
        inliers = observations[pose.inliers]
        if len(inliers) < max(options.min_inlier_count, options.min_inlier_ratio * len(observations)):
            return failed
        if self._verifier.count_cells(inliers.points, pose.camera) < options.min_occupied_cells:
            return failed
        return Localization(record.name, pose.cam_from_world, pose.camera, observations=inliers)

    def _estimate_pose(self, query: Query, observations: Observations, tolerance: float) -> Localization:
        """Return the result of the candidate camera that has the most inliers."""
        candidates = self._query_cameras.list_candidates(query)
        results = (self._solve_pnp(query.record, candidate, observations, tolerance) for candidate in candidates)
        return max(results, key=lambda result: result.inliers)

    def _localize_by_matches(self, query: Query, match_counts: Mapping[int, int]) -> Localization:
        """Estimate the pose from the map images with matches, and verify it against all that were attempted."""
        record, options = query.record, self._options
        sources = [
            (self._map_records[image], self._map.observations[image]) for image, count in match_counts.items() if count
        ]
        if not sources:
            return Localization(record.name, failure="no map image matches it")
        aligned = transfer_aligned(sources, record, self._store, self._image_cache, options.point_transfer)
        result = self._estimate_pose(query, aligned, options.aligned_tolerance)
        if result.inliers < options.target_aligned_inlier_count:
            unaligned = [transfer_unaligned(*source, record, self._store, options.point_transfer) for source in sources]
            combined = Observations.concatenate([aligned, *unaligned])
            combined_result = self._estimate_pose(query, combined, options.unaligned_tolerance)
            if combined_result.inliers > options.min_unaligned_inlier_gain * result.inliers:
                result = combined_result
        if result.camera is None or result.cam_from_world is None:
            return result
        pose = PoseHypothesis(record, result.camera, result.cam_from_world, result.observations)
        pairs = {image: self._store.read_pair(self._map_records[image], record) for image in match_counts}
        failure = describe_weak_support(self._verifier.measure_support(pose, aligned, pairs), options)
        return Localization(record.name, failure=failure) if failure else result

    def localize(self, query: Query, ranking: Sequence[int] | None = None) -> Localization:
        """Without a `ranking`, the map images are retrieved."""
        record = self._query_cameras.mark_record(query)
        if record.metadata.is_mirrored != self._is_map_mirrored:
            return Localization(record.name, failure="it is stored mirrored; save it upright")
        match_counts = self._match_ranked_images(record, self._rank_map_images(record, ranking))
        retrieved = [self._map_records[image].name for image in match_counts]
        return replace(self._localize_by_matches(replace(query, record=record), match_counts), retrieved=retrieved)
