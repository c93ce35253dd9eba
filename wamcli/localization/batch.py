"""Localizing a set of queries, from input files to result files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wamcli.colmap import hloc_files
from wamcli.colmap.model import SparseModel
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io import outputs
from wamcli.io.poses import decode_pose
from wamcli.localization import datasets
from wamcli.localization.hloc_export import export_localization
from wamcli.localization.map_building import load_or_build_map
from wamcli.localization.metrics import summarize_localization
from wamcli.localization.options import (
    DEFAULT_LOCALIZATION_OPTIONS,
    DEFAULT_MAP_OPTIONS,
    LocalizationOptions,
    MapOptions,
)
from wamcli.localization.point_map import has_unlabeled_map_of
from wamcli.localization.query_localizer import Localization, QueryLocalizer
from wamcli.localization.results import ResultFiles, ResultRow, make_result_row
from wamcli.matching.matcher import Matcher
from wamcli.sfm.pair_selection import PairSelection, read_pair_selection, read_rankings
from wamcli.sfm.progress import PlanCallback, ProgressCallback, ignore_plan, ignore_progress
from wamcli.sfm.resources import open_resources

HLOC_NAME = "hloc"


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `wam localize`. A path that is None takes that command's default."""

    scene_directory: Path
    output_directory: Path
    _: KW_ONLY
    query_paths: Sequence[Path] = ()  # directories, images or query lists
    model_path: Path | None = None
    image_directory: Path | None = None
    mask_directory: Path | None = None
    truth_path: Path | None = None
    hold_out_interval: int | None = None  # Every nth map image becomes a query, in place of `query_paths`.
    map_pairs_path: Path | None = None
    query_pairs_path: Path | None = None
    exports_hloc: bool = False
    overwrite: bool = False
    ray_address: str | None = None
    weights_path: Path | None = None  # only so that no output replaces it
    map: MapOptions = DEFAULT_MAP_OPTIONS
    localization: LocalizationOptions = DEFAULT_LOCALIZATION_OPTIONS


@dataclass(frozen=True)
class BatchInputs:
    """The validated inputs of a batch."""

    options: BatchOptions
    query_set: datasets.QuerySet
    map_pairs: PairSelection
    rankings: Mapping[str, Sequence[int]]  # by query name; empty unless `options.query_pairs_path` is set
    result_files: ResultFiles

    @property
    def paths(self) -> list[Path | None]:
        """The files that no output may replace."""
        options = self.options
        return [*self.query_set.input_paths, options.map_pairs_path, options.query_pairs_path, options.weights_path]


@dataclass(frozen=True)
class BatchReport:
    map_model: SparseModel
    rows: list[ResultRow]  # of this batch
    summary: dict[str, Any]  # the content of summary.json
    poses: np.ndarray  # (n, 3, 4) cam_from_world, including those of earlier runs
    stale_warnings: list[str]  # one for each output of an earlier run that does not match this one


def _check_outputs(inputs: BatchInputs) -> None:
    options = inputs.options
    inputs.result_files.check_replaceable(inputs.paths, options.overwrite)
    if options.exports_hloc:
        outputs.check_output_directory(options.output_directory / HLOC_NAME, inputs.paths, options.overwrite)


def load_batch_inputs(options: BatchOptions, colmap_runner: SubprocessRunner) -> BatchInputs:
    """Read the model and the lists. Raise InputError for an invalid input, or an output that may not be replaced."""
    scene_directory = options.scene_directory
    reference = datasets.load_reference_model(
        scene_directory, colmap_runner, options.model_path, options.image_directory, options.mask_directory
    )
    if options.hold_out_interval:
        query_set, aachen_version = datasets.hold_out_queries(reference, options.hold_out_interval), None
    else:
        query_set = datasets.load_query_set(
            scene_directory, reference, options.query_paths, options.truth_path, colmap_runner
        )
        aachen_version = datasets.get_aachen_version(scene_directory, reference)
    map_names, query_names = query_set.reference.model.names, query_set.query_names
    map_pairs = read_pair_selection("auto", options.map_pairs_path, None, set(reference.model.names))
    rankings = read_rankings(options.query_pairs_path, query_names, map_names) if options.query_pairs_path else {}
    if options.exports_hloc:
        hloc_files.check_image_names([*map_names, *query_names])
    inputs = BatchInputs(options, query_set, map_pairs, rankings, ResultFiles(options.output_directory, aachen_version))
    _check_outputs(inputs)
    return inputs


def _summarize_batch(rows: Sequence[ResultRow], query_set: datasets.QuerySet, map_model: SparseModel) -> dict[str, Any]:
    errors = [row["errors"] for row in rows if row["name"] in query_set.true_poses]
    return {
        "map_photos": len(map_model.names),
        "map_points": len(map_model.points),
        "queries": len(rows),
        "localized": sum(not row["failure"] for row in rows),
        **(summarize_localization(errors) if errors else {}),
    }


def _retire_stale_export(inputs: BatchInputs, model_id: str, default_model_id: str | None) -> list[str]:
    """Move an hloc export of another model. One whose manifest has no source is of `default_model_id`."""
    directory = inputs.options.output_directory / HLOC_NAME
    if (directory / "sfm").is_dir() and outputs.read_manifest(directory).get("source", default_model_id) != model_id:
        return [outputs.retire_stale_directory(directory.parent, HLOC_NAME, inputs.paths)]
    return []


def localize_queries(
    inputs: BatchInputs,
    matcher: Matcher,
    colmap_runner: SubprocessRunner,
    progress: ProgressCallback = ignore_progress,
    on_plan: PlanCallback = ignore_plan,
    on_result: Callable[[ResultRow], None] = lambda _row: None,
) -> BatchReport:
    """Build or load the map, localize each query, and write the results. `on_result` is called after each query."""
    options, query_set = inputs.options, inputs.query_set
    reference, queries, model_id = query_set.reference, query_set.queries, query_set.reference.model.compute_id()
    resources = open_resources(matcher, options.output_directory, options.map.sfm, options.ray_address)
    with resources as (store, image_cache, executor):
        # Stored results without a model id were localized in the stored map, which the next step may replace.
        stored_model_id = model_id if has_unlabeled_map_of(store, reference, inputs.map_pairs) else None
        point_map = load_or_build_map(
            reference, inputs.map_pairs, store, image_cache, executor, colmap_runner, options.map, progress, on_plan
        )
        localizer = QueryLocalizer(point_map, store, image_cache, executor, colmap_runner, options.localization)
        decode_errors = image_cache.preload_retrieval_features([query.record for query in queries], progress)
        readable_queries = [query for query in queries if query.record not in decode_errors]
        rankings = localizer.prefetch_matches(readable_queries, inputs.rankings, progress)

        results, rows = [], list[ResultRow]()
        with progress("Localizing") as update:
            for query in queries:
                update(len(rows), len(queries))
                record, error = query.record, decode_errors.get(query.record)
                result = (
                    Localization(record.name, failure=error)
                    if error
                    else localizer.localize(query, rankings[record.name])
                )
                results.append((record, result))
                rows.append(make_result_row(result, query_set.true_poses.get(record.name), model_id, record.digest))
                on_result(rows[-1])

        summary = _summarize_batch(rows, query_set, point_map.model)
        _check_outputs(inputs)  # Again, because localization may have taken hours.
        all_rows, stale_warnings = inputs.result_files.write(rows, summary, stored_model_id, inputs.paths)
        if options.exports_hloc:
            with outputs.replace_directory(options.output_directory / HLOC_NAME, source=model_id) as directory:
                export_localization(directory, point_map, results, colmap_runner)
        else:
            stale_warnings += _retire_stale_export(inputs, model_id, stored_model_id)
    poses = np.array([decode_pose(row["pose"], row["name"]) for row in all_rows if row["pose"]])
    return BatchReport(point_map.model, rows, summary, poses, stale_warnings)
