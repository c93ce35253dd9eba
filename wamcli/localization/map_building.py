"""Building the map of a reference model: pair matching, track building and triangulation."""

from collections.abc import Sequence

import numpy as np

from wamcli.colmap.cameras import make_colmap_transform
from wamcli.colmap.projection import compute_pixels_per_radian, unproject_points
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.errors import InputError
from wamcli.geometry import transform_points
from wamcli.localization.datasets import ReferenceModel
from wamcli.localization.options import DEFAULT_MAP_OPTIONS, MapOptions, TriangulationOptions
from wamcli.localization.point_map import (
    PointMap,
    compute_map_key,
    format_map_settings,
    get_map_path,
    read_map,
    write_map,
)
from wamcli.localization.triangulation import Rays, triangulate_tracks
from wamcli.matching.estimation import compute_pixels_per_unit
from wamcli.sfm.executors import Executor
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.progress import PlanCallback, ProgressCallback, ignore_plan, ignore_progress
from wamcli.sfm.resources import clear_caches
from wamcli.sfm.retrieval import RetrievalIndex, retrieve_images
from wamcli.sfm.scene_matching import match_scene
from wamcli.sfm.store import MatchStore
from wamcli.sfm.track_building import build_tracks
from wamcli.sfm.tracks import Observations, rank_by_covisibility


def triangulate_in_reference(
    reference: ReferenceModel,
    observations: Sequence[Observations],
    colmap_runner: SubprocessRunner,
    options: TriangulationOptions,
) -> tuple[np.ndarray, list[Observations]]:
    """Apply `triangulate_tracks` with the cameras and poses of `reference`."""
    rays = []
    for record, camera, image_observations in zip(
        reference.records, reference.model.cameras, observations, strict=True
    ):
        colmap_points = transform_points(make_colmap_transform(record.metadata), image_observations.points)
        directions = colmap_runner.call(unproject_points, camera, colmap_points).astype(np.float32)
        focal_length = colmap_runner.call(compute_pixels_per_radian, camera)
        rays.append(Rays(directions, focal_length / compute_pixels_per_unit(record.metadata.size)))
    return triangulate_tracks(reference.model.cam_from_world, observations, rays, options)


def load_or_build_map(
    reference: ReferenceModel,
    selection: PairSelection,
    store: MatchStore,
    image_cache: ImageCache,
    executor: Executor,
    colmap_runner: SubprocessRunner,
    options: MapOptions = DEFAULT_MAP_OPTIONS,
    progress: ProgressCallback = ignore_progress,
    on_plan: PlanCallback = ignore_plan,
) -> PointMap:
    """Return the stored map if it has the same inputs and options. Otherwise, build the map and store it."""
    records, path = reference.records, get_map_path(store)
    key = compute_map_key(format_map_settings(store.settings, options), reference, selection)
    if stored_map := read_map(path, key, reference, options.sfm.retrieval):
        return stored_map
    if decode_errors := image_cache.preload_retrieval_features(records, progress):
        raise InputError(next(iter(decode_errors.values())))

    index, ranking_length = (
        RetrievalIndex.build(records, image_cache, options.sfm.retrieval),
        options.covisible_image_count,
    )
    rankings = [ranking[:ranking_length] for ranking in rank_by_covisibility(reference.model.point_indices, 1)]
    for image, record in enumerate(records):
        if selection.is_adaptive and not rankings[image]:  # The model has no points in this image.
            retrieved = retrieve_images(index, record, ranking_length, store, image_cache)
            rankings[image] = [candidate for candidate in retrieved if candidate != image]
    graph = match_scene(records, selection, rankings, store, executor, options.sfm, progress, on_plan)
    clear_caches(store, image_cache, executor)
    observations = build_tracks(records, graph, store, image_cache, options.sfm.track_building, progress)
    clear_caches(store, image_cache, executor)
    with progress("Triangulating"):
        points, observations = triangulate_in_reference(reference, observations, colmap_runner, options.triangulation)
    if not len(points):
        raise InputError(
            f"{reference.image_directory}: no point is consistent with the model's poses; "
            "check that the model was reconstructed from these images"
        )
    point_map = PointMap.from_reference(reference, points, observations, index)
    write_map(path, key, point_map)
    return point_map
