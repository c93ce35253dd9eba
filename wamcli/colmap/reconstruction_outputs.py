"""The output directories of a reconstruction. Each records what it was computed from, so that it can become stale."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from wamcli.colmap.database import read_content_digest
from wamcli.colmap.mapping import MappingAttempt
from wamcli.colmap.point_colors import write_colored_model
from wamcli.colmap.reconstruction_inputs import (
    HLOC_NAME,
    STATIC_MASKS_NAME,
    UNDISTORTED_NAME,
    ReconstructionInputs,
    ReconstructionOptions,
    get_model_name,
)
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.colmap.undistortion import undistort_model
from wamcli.io import outputs
from wamcli.io.files import compute_digest
from wamcli.io.image_records import ImageRecord
from wamcli.sfm.executors import Executor
from wamcli.sfm.progress import ProgressCallback
from wamcli.sfm.static_masks import find_static_regions, get_mask_path, write_mask
from wamcli.sfm.store import MatchStore


@dataclass(frozen=True)
class SourceDigests:
    database: str
    database_and_model: str  # with the largest model

    def get_digest(self, name: str) -> str:
        """Return the digest of the files from which the output directory `name` is computed."""
        return self.database_and_model if name == UNDISTORTED_NAME else self.database


def compute_source_digests(options: ReconstructionOptions) -> SourceDigests:
    database_digest = str(read_content_digest(options.database_path))
    model_files = outputs.read_manifest(options.model_directory).get("files")
    return SourceDigests(database_digest, compute_digest(repr((database_digest, model_files)).encode()))


def replace_output_directory(
    options: ReconstructionOptions, name: str, **metadata: str | None
) -> AbstractContextManager[Path]:
    source_digest = compute_source_digests(options).get_digest(name)
    return outputs.replace_directory(options.output_directory / name, source=source_digest, **metadata)


def retire_stale_directories(
    inputs: ReconstructionInputs, initial_digests: SourceDigests, model_count: int | None
) -> list[str]:
    """Move the outputs of other inputs, and the models after the first `model_count`, if this run wrote any.

    A directory whose manifest has no source is assumed to match the files that this run started with.
    """
    output_directory, digests = inputs.options.output_directory, compute_source_digests(inputs.options)
    paths = (path for path in output_directory.glob("sparse/*") if path.name.isdecimal())
    indices = {get_model_name(index): index for index in sorted(int(path.name) for path in paths)}

    def is_stale(name: str) -> bool:
        source = outputs.read_manifest(output_directory / name).get("source", initial_digests.get_digest(name))
        return source != digests.get_digest(name) or (model_count is not None and indices.get(name, 0) >= model_count)

    return [
        outputs.retire_stale_directory(output_directory, name, inputs.paths)
        for name in (*indices, HLOC_NAME, UNDISTORTED_NAME)
        if any((output_directory / name).glob("*")) and is_stale(name)
    ]


def write_static_masks(
    inputs: ReconstructionInputs, records: Sequence[ImageRecord], store: MatchStore, executor: Executor
) -> tuple[Sequence[ImageRecord], dict[str, float]]:
    """Return the records to match, and by name the ratio of each image that is static.

    If any is, all masks are written to one directory, including the user's, so that `wam localize` can use it.
    """
    options, directory = inputs.options.static_regions, inputs.options.output_directory / STATIC_MASKS_NAME
    regions = find_static_regions(records, store, executor, options) if options else iter(())
    if not (first := next(regions, None)):
        return records, {}
    inputs.check_directory_replaceable(STATIC_MASKS_NAME)
    static_ratios = {}
    with outputs.replace_directory(directory) as new_directory:
        for record, region in itertools.chain([first], regions):
            static_ratios[record.name] = float(region.mean())
            write_mask(record, region, new_directory)
        for record in (record for record in records if record.name not in static_ratios):
            write_mask(record, None, new_directory)
    return [
        record.with_mask(get_mask_path(record, directory)) if record.name in static_ratios else record
        for record in records
    ], static_ratios


def _make_relative(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, so that both can be moved together; absolute if on another drive."""
    path, start = path.resolve(), start.resolve()
    return (path.relative_to(start, walk_up=True) if path.anchor == start.anchor else path).as_posix()


def write_models(
    inputs: ReconstructionInputs,
    attempt: MappingAttempt,
    mask_directory: Path | None,
    colmap_runner: SubprocessRunner,
    progress: ProgressCallback,
) -> None:
    """Write every model of `attempt` and, if requested, an undistorted copy of the largest."""
    options, records = inputs.options, attempt.assignment.records
    names = list(map(get_model_name, range(len(attempt.models))))
    for name in names:
        inputs.check_directory_replaceable(name)
    for name, model_directory in zip(names, attempt.model_directories, strict=True):
        # A model's manifest records the mask directory for `wam localize`.
        masks = _make_relative(mask_directory, options.output_directory / name) if mask_directory else None
        with replace_output_directory(options, name, masks=masks) as directory:
            colmap_runner.call(write_colored_model, model_directory, records, directory)
    if options.undistorts:
        with progress("Undistorting"), replace_output_directory(options, UNDISTORTED_NAME) as directory:
            colmap_runner.call(undistort_model, options.model_directory, records, directory)
            inputs.check_directory_replaceable(UNDISTORTED_NAME)
