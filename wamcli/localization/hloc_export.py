"""Exporting a localization run in the format that `hloc.localize_sfm` reads."""

from collections.abc import Sequence
from pathlib import Path

from wamcli.colmap.cameras import make_colmap_transform
from wamcli.colmap.hloc_files import write_hloc_files
from wamcli.colmap.model_writing import write_model
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.geometry import transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.localization.point_map import PointMap
from wamcli.localization.query_localizer import Localization
from wamcli.sfm.tracks import find_shared_observations


def export_localization(
    output_directory: Path,
    point_map: PointMap,
    results: Sequence[tuple[ImageRecord, Localization]],
    colmap_runner: SubprocessRunner,
) -> None:
    """Only localized queries are listed, because hloc would give any other the pose of a map image."""
    map_records = point_map.index.records
    observations_by_name = dict(zip((record.name for record in map_records), point_map.observations, strict=True))
    localized = [(record, result) for record, result in results if result.localized]
    map_keypoints = [(record, observations_by_name[record.name].points) for record in map_records]
    query_keypoints = [(record, result.observations.points) for record, result in localized]
    matches = (
        ((result.name, map_name), find_shared_observations(result.observations, observations_by_name[map_name]))
        for _, result in localized
        for map_name in result.retrieved
    )
    write_hloc_files(output_directory, map_keypoints + query_keypoints, matches)
    colmap_points = [
        transform_points(make_colmap_transform(record.metadata), points) for record, points in map_keypoints
    ]
    colmap_runner.call(write_model, point_map.model, colmap_points, output_directory / "sfm")
    rows = (
        [result.name, camera.model, *camera.size, *camera.params]
        for _, result in localized
        if (camera := result.camera)
    )
    (output_directory / "queries.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows), "utf-8")
