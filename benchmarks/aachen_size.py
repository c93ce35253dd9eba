"""The stages around the network: their memory at the size of Aachen v1.1, and their time per pair on real images.

python -m benchmarks.aachen_size memory
python -m benchmarks.aachen_size cost SCENE      (as for `wam localize`)
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.image_records import ImageRecord
from wamcli.io.metadata import ImageMetadata
from wamcli.localization.datasets import ReferenceModel, load_query_set, load_reference_model
from wamcli.localization.map_building import load_or_build_map, triangulate_in_reference
from wamcli.localization.options import TriangulationOptions
from wamcli.localization.query_localizer import QueryLocalizer
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.matcher import Matcher
from wamcli.sfm import retrieval
from wamcli.sfm.options import TrackBuildingOptions
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.resources import open_resources
from wamcli.sfm.scene_matching import match_scene
from wamcli.sfm.tracks import Observations, rank_by_covisibility, remove_redundant_two_view_tracks

IMAGE_COUNT, PAIRS_PER_IMAGE, NEW_POINTS_PER_IMAGE, TRACK_LENGTH = 6700, 21, 1000, 5


def generate_scene(rng: np.random.Generator) -> tuple[ReferenceModel, list[Observations]]:
    """Return cameras along a line, and their exact observations of random points."""
    camera = Camera("SIMPLE_PINHOLE", (1600, 1200), (1200, 800, 600))
    names, metadata = list(map(str, range(IMAGE_COUNT))), ImageMetadata(camera.size, 1, b"", None, 1)
    records = [ImageRecord(name, Path(), metadata, None, name) for name in names]
    points = rng.uniform([0, -3, 8], [1, 3, 12], ((IMAGE_COUNT + TRACK_LENGTH) * NEW_POINTS_PER_IMAGE, 3))
    points[:, 0] += np.arange(len(points)) // NEW_POINTS_PER_IMAGE
    poses = np.array([np.c_[np.eye(3), [-index - TRACK_LENGTH / 2, 0, 0]] for index in range(IMAGE_COUNT)])
    observations = []
    for index, pose in enumerate(poses):
        track_ids = index * NEW_POINTS_PER_IMAGE + np.arange(TRACK_LENGTH * NEW_POINTS_PER_IMAGE, dtype=np.int32)
        camera_points = points[track_ids] + pose[:, 3]
        projections = 1200 * camera_points[:, :2] / camera_points[:, 2:] + [799.5, 599.5]
        observations.append(Observations(track_ids, projections.astype(np.float32)))
    model = SparseModel(names, [camera] * IMAGE_COUNT, poses, points, [])
    return ReferenceModel(Path(), model, records, Path()), observations


def measure_memory() -> None:
    """Track building needs real images, so its result is generated. Its own memory is bounded by its caches."""
    rng, start_time = np.random.default_rng(0), time.time()
    reference, observations = generate_scene(rng)
    records, control_points = reference.records, rng.uniform(0, 1000, (300, 2))
    pairs = [
        (first, second)
        for index, first in enumerate(records)
        for second in records[index + 1 : index + 1 + PAIRS_PER_IMAGE]
    ]
    matches = PairMatches(Correspondences.from_points(control_points, control_points, np.ones(300)), None)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(SubprocessRunner()) as colmap_runner,
        open_resources(Matcher(), Path(directory)) as (store, _, executor),
    ):
        for pair in pairs:
            store.write_pair(*pair, matches)
        selection = PairSelection("list", [(first.name, second.name) for first, second in pairs])
        graph = match_scene(records, selection, [], store, executor)
        match_count = sum(len(store.read_pair(records[first], records[second])) for first, second in graph.edges)
        rank_by_covisibility([part.track_ids for part in observations], 1)
        target_count = TrackBuildingOptions().target_long_track_count
        filtered = remove_redundant_two_view_tracks(observations, target_count, [64] * IMAGE_COUNT)
        points, inliers = triangulate_in_reference(reference, filtered, colmap_runner, TriangulationOptions())
    print(f"{IMAGE_COUNT} images, {len(graph.edges):,} pairs, {match_count:,} control points, {len(points):,} points")
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{sum(map(len, inliers)):,} observations; {time.time() - start_time:.0f} s, {peak_gib:.2f} GiB")


def measure_cost(scene: str) -> None:
    """On one core. The network's time is that of the encoder, the context module, coarse scores and the fine stage."""
    torch.set_num_threads(1)
    network_seconds = 0.0

    def add_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **keywords: Any) -> Any:
            nonlocal network_seconds
            start_time, result = time.thread_time(), function(*arguments, **keywords)
            network_seconds += time.thread_time() - start_time
            return result

        return call_timed

    for name in ("encode", "match", "refine"):
        setattr(InferenceEngine, name, add_timer(getattr(InferenceEngine, name)))
    retrieval.compute_overlap_score = add_timer(retrieval.compute_overlap_score)
    with ExitStack() as stack:
        colmap_runner = stack.enter_context(closing(SubprocessRunner()))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        reference, matcher = load_reference_model(Path(scene), colmap_runner), Matcher()
        queries = load_query_set(Path(scene), reference, [], None, colmap_runner).queries
        matcher.match(*(record.path for record in reference.records[:2]))
        store, image_cache, executor = stack.enter_context(open_resources(matcher, directory))

        def read_counters() -> np.ndarray:
            return np.array([time.process_time(), network_seconds, store.written_pair_count])

        at_start = read_counters()
        point_map = load_or_build_map(reference, PairSelection(), store, image_cache, executor, colmap_runner)
        after_map = read_counters()
        localizer = QueryLocalizer(point_map, store, image_cache, executor, colmap_runner)
        for query in queries:
            localizer.localize(query)
        at_end = read_counters()
    stages = ("map", len(reference.records), after_map - at_start), ("queries", len(queries), at_end - after_map)
    for name, image_count, (seconds, network_part, pair_count) in stages:
        print(f"{name}: {seconds / image_count:.2f} core-seconds per image, {pair_count:.0f} pairs")
        print(f"  per pair: {1000 * seconds / pair_count:.0f} ms, network {1000 * network_part / pair_count:.0f} ms")
    seconds, network_part, pair_count = at_end - at_start
    print(f"total: {1000 * (seconds - network_part) / pair_count:.0f} ms per pair outside the network")


if __name__ == "__main__":
    {"memory": measure_memory, "cost": measure_cost}[sys.argv[1]](*sys.argv[2:])
