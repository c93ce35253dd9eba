"""Reconstruction: from a directory of images to a COLMAP database and a sparse model."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wamcli.colmap.calibration import Calibration, calibrate_cameras
from wamcli.colmap.cameras import CameraAssignment, find_mirrored_images, get_camera_model_ids
from wamcli.colmap.cycle_consistency import find_inconsistent_pairs
from wamcli.colmap.database import copy_database, write_database
from wamcli.colmap.hloc_files import write_hloc_files
from wamcli.colmap.mapping import MapperChoice, MappingOptions
from wamcli.colmap.model_selection import ModelSelection, select_models
from wamcli.colmap.pair_verification import collect_pair_points, verify_with_cameras
from wamcli.colmap.reconstruction_inputs import (
    HLOC_NAME,
    STATIC_MASKS_NAME,
    ReconstructionInputs,
    ReconstructionOptions,
    assign_cameras,
    check_image_count,
)
from wamcli.colmap.reconstruction_outputs import (
    compute_source_digests,
    replace_output_directory,
    retire_stale_directories,
    write_models,
    write_static_masks,
)
from wamcli.colmap.reconstruction_report import ReconstructionReport
from wamcli.colmap.relative_pose import PairPoints
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io import outputs
from wamcli.io.image_records import ImageRecord
from wamcli.matching.matcher import Matcher
from wamcli.sfm.doppelgangers import measure_edges, remove_incomplete_edges
from wamcli.sfm.pair_selection import to_index_pairs
from wamcli.sfm.progress import PlanCallback, ProgressCallback, ignore_plan, ignore_progress
from wamcli.sfm.resources import clear_caches, open_resources
from wamcli.sfm.retrieval import RetrievalIndex, rank_indexed_images
from wamcli.sfm.scene_matching import match_scene
from wamcli.sfm.static_regions import remove_static_tracks
from wamcli.sfm.track_building import build_tracks
from wamcli.sfm.tracks import Observations
from wamcli.sfm.two_view import TwoViewGeometry, select_covisible_pairs
from wamcli.sfm.view_graph import IndexPair


def _assign_decodable_images(
    inputs: ReconstructionInputs, decode_errors: Mapping[ImageRecord, str], colmap_runner: SubprocessRunner
) -> tuple[CameraAssignment, list[str]]:
    """Return the cameras of the images without a decode error, and one message per skipped file."""
    if not decode_errors:
        return inputs.assignment, inputs.images.skipped
    records = [record for record in inputs.images.records if record not in decode_errors]
    skipped = [*inputs.images.skipped, *decode_errors.values()]
    check_image_count(replace(inputs.images, records=records, skipped=skipped))
    return assign_cameras(records, inputs.options.cameras, colmap_runner), skipped


def _select_pairs_and_calibrate(
    inputs: ReconstructionInputs,
    assignment: CameraAssignment,
    observations: Sequence[Observations],
    colmap_runner: SubprocessRunner,
) -> tuple[list[IndexPair], Calibration]:
    """Return the covisible pairs whose rotations are consistent, and the cameras that the tracks support."""
    options, records = inputs.options, assignment.records
    pairs = select_covisible_pairs(
        observations, to_index_pairs(records, inputs.pair_selection.excluded), options.two_view
    )
    samples = [
        collect_pair_points(pair, records, observations).subsample(options.two_view.max_sample_count) for pair in pairs
    ]
    calibration = colmap_runner.call(calibrate_cameras, assignment, samples, options.cameras, options.calibration)
    cameras = calibration.assignment.image_cameras
    inconsistent_pairs = colmap_runner.call(find_inconsistent_pairs, samples, cameras, options.cycles)
    return [pair for pair in pairs if pair not in inconsistent_pairs], calibration


def _write_verified_pairs(
    inputs: ReconstructionInputs,
    assignment: CameraAssignment,
    observations: Sequence[Observations],
    pairs: Sequence[IndexPair],
    colmap_runner: SubprocessRunner,
    progress: ProgressCallback,
) -> list[PairPoints]:
    """Write the database and, if requested, hloc's files. Return a sample of the inliers of each verified pair."""
    options, records, cameras = inputs.options, assignment.records, assignment.image_cameras
    hloc_matches: list[tuple[list[str], np.ndarray]] = []
    samples = []

    def verify_pairs() -> Iterator[TwoViewGeometry]:
        with progress("Verifying pairs") as update:
            for completed_count, pair in enumerate(pairs, 1):
                if geometry := verify_with_cameras(
                    pair, records, cameras, observations, options.two_view, colmap_runner
                ):
                    inliers = geometry.matches[geometry.inliers]
                    sample = collect_pair_points(pair, records, observations, inliers).subsample(
                        options.two_view.max_sample_count
                    )
                    samples.append(replace(sample, is_planar=geometry.homography is not None))
                    if options.exports_hloc:
                        hloc_matches.append(([records[image].name for image in pair], inliers))
                    yield geometry
                update(completed_count, len(pairs))

    model_ids = colmap_runner.call(get_camera_model_ids)
    write_database(options.database_path, assignment, model_ids, observations, verify_pairs())
    if options.exports_hloc:
        keypoints = (image_observations.points for image_observations in observations)
        with replace_output_directory(options, HLOC_NAME) as directory:
            write_hloc_files(directory, zip(records, keypoints, strict=True), hloc_matches)
    return samples


def _make_mapping_options(
    options: ReconstructionOptions, mapper: MapperChoice, records: Sequence[ImageRecord]
) -> MappingOptions:
    cameras = options.cameras
    given_images = frozenset(
        image for image, record in enumerate(records) if cameras.params or record.name in cameras.explicit_cameras
    )
    fixed_images = given_images if options.fixes_intrinsics else frozenset()
    return MappingOptions(mapper, fixed_images, tests_sharing=cameras.sharing == "auto" and not given_images)


def _build_models(
    inputs: ReconstructionInputs,
    calibration: Calibration,
    pairs: Sequence[PairPoints],
    mapping_options: MappingOptions,
    mask_directory: Path | None,
    colmap_runner: SubprocessRunner,
    progress: ProgressCallback,
) -> ModelSelection:
    """Map the database, and write the best attempt's models. If it has other cameras, so will the database."""
    options, records = inputs.options, calibration.assignment.records
    mirrored_records = set(find_mirrored_images(records))
    pairs = [pair for pair in pairs if mirrored_records.isdisjoint(records[image] for image in pair.pair)]
    model_ids = colmap_runner.call(get_camera_model_ids)
    work_directory = options.output_directory / outputs.WORK_DIRECTORY_NAME / ".mapping"
    shutil.rmtree(work_directory, ignore_errors=True)
    work_directory.mkdir()
    try:
        selection = select_models(
            options.database_path,
            pairs,
            calibration,
            model_ids,
            mapping_options,
            work_directory,
            colmap_runner,
            progress,
        )
        if best := selection.best:
            inputs.check_outputs_replaceable()
            if best.assignment != calibration.assignment:
                copy_database(options.database_path, options.database_path, best.assignment, model_ids)
            write_models(inputs, best, mask_directory, colmap_runner, progress)
    finally:
        shutil.rmtree(work_directory, ignore_errors=True)
    return selection


def reconstruct_scene(
    inputs: ReconstructionInputs,
    matcher: Matcher,
    colmap_runner: SubprocessRunner,
    progress: ProgressCallback = ignore_progress,
    on_plan: PlanCallback = ignore_plan,
) -> ReconstructionReport:
    """Match the images, build tracks and write the requested outputs. `inputs` is from `load_reconstruction_inputs`."""
    options, pair_selection = inputs.options, inputs.pair_selection
    resources = open_resources(matcher, options.output_directory, options.sfm, options.ray_address)
    with resources as (store, image_cache, executor):
        initial_digests = compute_source_digests(options)
        decode_errors = image_cache.preload_retrieval_features(inputs.images.records, progress)
        assignment, skipped = _assign_decodable_images(inputs, decode_errors, colmap_runner)
        records, static_ratios = write_static_masks(inputs, assignment.records, store, executor)
        assignment, rankings = replace(assignment, records=records), []
        if pair_selection.is_adaptive:
            if static_ratios:
                image_cache.preload_retrieval_features(records, progress)
            index = RetrievalIndex.build(records, image_cache, options.sfm.retrieval)
            rankings = rank_indexed_images(index, store, image_cache, progress)
        graph = match_scene(records, pair_selection, rankings, store, executor, options.sfm, progress, on_plan)
        clear_caches(store, image_cache, executor)
        false_links = list[IndexPair]()
        if options.doppelgangers:
            evidence = measure_edges(records, graph, store, options.doppelgangers)
            false_links = remove_incomplete_edges(graph, evidence, options.doppelgangers)
        observations = build_tracks(records, graph, store, image_cache, options.sfm.track_building, progress)
        clear_caches(store, image_cache, executor)

        if options.static_regions and static_ratios:
            static_pairs = (pair for pair in graph.edges if all(records[image].name in static_ratios for image in pair))
            observations = remove_static_tracks(records, observations, static_pairs, options.static_regions)
        pairs, calibration = _select_pairs_and_calibrate(inputs, assignment, observations, colmap_runner)
        inputs.check_outputs_replaceable()  # Again, because matching may have taken hours.
        samples = _write_verified_pairs(inputs, calibration.assignment, observations, pairs, colmap_runner, progress)
        selection = None
        if samples and options.mapper:
            mapping_options = _make_mapping_options(options, options.mapper, records)
            mask_directory = options.output_directory / STATIC_MASKS_NAME if static_ratios else options.mask_directory
            selection = _build_models(
                inputs, calibration, samples, mapping_options, mask_directory, colmap_runner, progress
            )
        elif samples:
            options.model_directory.parent.mkdir(exist_ok=True)  # `colmap mapper` requires its output directory.
        best = selection and selection.best
        return ReconstructionReport(
            assignment=(best or calibration).assignment,
            skipped=skipped,
            static_ratios=static_ratios,
            graph=graph,
            false_links=false_links,
            new_pair_count=store.written_pair_count,
            track_count=len(np.unique(np.concatenate([part.track_ids for part in observations]))),
            inlier_counts={sample.pair: sample.match_count for sample in samples},
            selection=selection,
            stale_warnings=retire_stale_directories(inputs, initial_digests, len(best.models) if best else None),
        )
