"""Hard localization splits: every fourth image is in the map; others are queries, unchanged and with simulated night.

    python -m benchmarks.localization SCENE... [--queries 12] [--method sift|PRESET:FILTER[:SIZE]]...

A query fails if it has no pose, or an error above 5 degrees or 5 % of its distance to the map's points. RootSIFT
matches every map image, uses the same triangulation and PnP solver, and accepts any pose that the solver returns.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from wamcli.colmap.absolute_pose import estimate_absolute_pose
from wamcli.colmap.model import compute_camera_centers
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.geometry import get_size, make_pixel_grid
from wamcli.io.image_records import read_image_record
from wamcli.localization.datasets import Query, ReferenceModel, load_reference_model
from wamcli.localization.map_building import load_or_build_map, triangulate_in_reference
from wamcli.localization.metrics import compute_localization_errors
from wamcli.localization.options import LocalizationOptions, TriangulationOptions
from wamcli.localization.query_localizer import QueryLocalizer
from wamcli.matching.matcher import Matcher
from wamcli.matching.sift import extract_root_sift, match_by_ratio_test
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.resources import open_resources
from wamcli.sfm.tracks import Observations
from wamcli.sfm.view_graph import find_components

Poses = list[np.ndarray | None]
SiftFeatures = tuple[np.ndarray, np.ndarray]  # keypoints and descriptors
MAP_INTERVAL = 4
MIN_SIFT_MATCH_COUNT = 15


def simulate_night(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Darken `image`, and add six colored lamps with saturated centers, slight blur and a small sensor's noise."""
    size, illumination = np.array(get_size(image)), np.full(image.shape, 0.012)
    for _ in range(6):
        squared_distances = ((make_pixel_grid(get_size(image)) - rng.random(2) * size) ** 2).sum(-1, keepdims=True)
        attenuation = (1 + squared_distances / (0.04 * size.max()) ** 2) ** 1.5
        illumination += rng.uniform(1, 6) * rng.uniform(0.3, 1, 3) / attenuation
    photons = rng.poisson(600 * cv2.GaussianBlur((image / 255) ** 2.2 * illumination, (0, 0), 0.8))
    return (255 * ((photons + rng.normal(0, 1.5, image.shape)) / 600).clip(0, 1) ** (1 / 2.2)).astype(np.uint8)


def extract_sift_features(path: Path) -> SiftFeatures:
    return extract_root_sift(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), 4096)


def build_sift_tracks(features: Sequence[SiftFeatures]) -> list[Observations]:
    """Match all pairs, and make a track of each connected component of their inliers."""
    keypoints, descriptors = zip(*features, strict=True)
    offsets, edges = np.cumsum([0, *map(len, keypoints)]), []
    for first, second in itertools.combinations(range(len(features)), 2):
        if len(matches := match_by_ratio_test(descriptors[first], descriptors[second])) >= MIN_SIFT_MATCH_COUNT:
            points = keypoints[first][matches[:, 0]], keypoints[second][matches[:, 1]]
            inliers = cv2.findFundamentalMat(*points, cv2.USAC_DEFAULT, 2, 0.999, 5000)[1]
            if inliers is not None and inliers.sum() >= MIN_SIFT_MATCH_COUNT:
                edges += (matches[inliers.ravel() > 0] + offsets[[first, second]]).tolist()
    track_ids = np.empty(offsets[-1], int)
    for track_id, component in enumerate(find_components(offsets[-1], edges)):
        track_ids[component] = track_id
    parts = map(Observations, np.split(track_ids, offsets[1:-1]), keypoints)
    return [Observations.concatenate([part]) for part in parts]


def localize_with_sift(
    reference: ReferenceModel, queries: Sequence[Query], colmap_runner: SubprocessRunner
) -> tuple[Poses, np.ndarray]:
    """Return the pose of each query, and the map's points."""
    map_features = [extract_sift_features(record.path) for record in reference.records]
    world_points, observations = triangulate_in_reference(
        reference, build_sift_tracks(map_features), colmap_runner, TriangulationOptions()
    )
    ids_by_keypoint = [dict(zip(map(bytes, part.points), part.track_ids, strict=True)) for part in observations]
    poses: Poses = []
    for query in queries:
        keypoints, descriptors = extract_sift_features(query.record.path)
        correspondences = {
            (query_index, point_ids[key])
            for (map_keypoints, map_descriptors), point_ids in zip(map_features, ids_by_keypoint, strict=True)
            for query_index, map_index in match_by_ratio_test(descriptors, map_descriptors)
            if (key := bytes(map_keypoints[map_index])) in point_ids
        }
        indices, tolerance = np.array(sorted(correspondences)), LocalizationOptions().unaligned_tolerance
        pose = None
        if len(indices) > 3:
            points = keypoints[indices[:, 0]] + 0.5, world_points[indices[:, 1]]
            pose = colmap_runner.call(estimate_absolute_pose, *points, query.camera, tolerance, refine=False)
        poses.append(pose.cam_from_world if pose else None)
    return poses, world_points


def localize_with_wam(
    reference: ReferenceModel, queries: Sequence[Query], colmap_runner: SubprocessRunner, method: str
) -> tuple[Poses, np.ndarray]:
    preset, filter_name, *size = method.split(":")
    matcher = Matcher(None, preset, int(size[0]) if size else None, filter_name)
    with (
        tempfile.TemporaryDirectory() as directory,
        open_resources(matcher, Path(directory)) as (store, image_cache, executor),
    ):
        point_map = load_or_build_map(reference, PairSelection(), store, image_cache, executor, colmap_runner)
        localizer = QueryLocalizer(point_map, store, image_cache, executor, colmap_runner)
        localizer.prefetch_matches(queries, {})
        return [localizer.localize(query).cam_from_world for query in queries], point_map.model.points


def score_poses(poses: Poses, true_poses: np.ndarray, world_points: np.ndarray) -> dict[str, float]:
    errors = np.full((len(poses), 2), np.inf)  # in percent of the distance to the points, and in degrees
    for row, pose, true_pose in zip(errors, poses, true_poses, strict=True):
        if pose is not None:
            distance = np.median(np.linalg.norm(world_points - compute_camera_centers(true_pose), axis=1))
            row[:] = np.multiply(compute_localization_errors(pose, true_pose), [100 / distance, 1])
    return {
        "failed": int((errors.max(1) > 5).sum()),
        "no_pose": int(np.isinf(errors[:, 0]).sum()),
        "median_degrees": round(float(np.median(errors[:, 1])), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("--queries", type=int, default=12)
    parser.add_argument("--method", action="append")
    arguments = parser.parse_args()
    for scene in arguments.scenes:
        with closing(SubprocessRunner()) as colmap_runner, tempfile.TemporaryDirectory() as directory:
            full, rng = load_reference_model(scene, colmap_runner, scene / "reference"), np.random.default_rng(0)
            reference = full.select_images(list(range(0, len(full.records), MAP_INTERVAL)))
            candidates = [index for index in range(len(full.records)) if index % MAP_INTERVAL]
            query_indices = rng.permutation(candidates)[: arguments.queries].tolist()
            queries = [Query(full.records[index], full.model.cameras[index]) for index in query_indices]
            for query in queries.copy():
                path = Path(directory, query.record.name)
                cv2.imwrite(str(path), simulate_night(cv2.imread(str(query.record.path)), rng))
                queries.append(Query(read_image_record(f"night/{path.name}", path), query.camera))
            count, true_poses = len(query_indices), full.model.cam_from_world[query_indices]
            for method in arguments.method or ["sift", "balanced:mutual"]:
                if method == "sift":
                    poses, world_points = localize_with_sift(reference, queries, colmap_runner)
                else:
                    poses, world_points = localize_with_wam(reference, queries, colmap_runner, method)
                result = {"scene": scene.name, "method": method, "queries": count}
                result["plain"] = score_poses(poses[:count], true_poses, world_points)
                result["night"] = score_poses(poses[count:], true_poses, world_points)
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
