"""Choosing the mapper and the camera sharing: an alternative is tried only if a model is rejected or incomplete."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wamcli.colmap.calibration import Calibration
from wamcli.colmap.cameras import CameraAssignment
from wamcli.colmap.database import copy_database
from wamcli.colmap.mapping import MapperName, MappingAttempt, MappingOptions, map_database, rank_mappers
from wamcli.colmap.pure_rotation import is_pure_rotation
from wamcli.colmap.relative_pose import PairPoints
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.sfm.progress import ProgressCallback
from wamcli.sfm.view_graph import find_components


@dataclass(frozen=True)
class ModelSelection:
    attempts: list[MappingAttempt]  # none if the camera only rotates

    @property
    def best(self) -> MappingAttempt | None:
        """The attempt that relates the most pairs of images; of equal ones, the first."""
        attempts = (attempt for attempt in self.attempts if attempt.models)
        return max(attempts, key=lambda attempt: sum(len(model.names) ** 2 for model in attempt.models), default=None)


def _find_missing_images(attempt: MappingAttempt, components: Sequence[Collection[int]]) -> set[int]:
    """Return the images that are not in the largest model of their connected component."""
    indices = {record.name: index for index, record in enumerate(attempt.assignment.records)}
    model_images = [{indices[name] for name in model.names} for model in attempt.models]
    missing = (min((set(part) - images for images in model_images), key=len, default=part) for part in components)
    return set[int]().union(*missing)


def _find_shared_images(assignment: CameraAssignment, candidates: Collection[int]) -> set[int]:
    counts = Counter(assignment.camera_indices)
    return {image for image in candidates if counts[assignment.camera_indices[image]] > 1}


def select_models(
    database_path: Path,
    pairs: Sequence[PairPoints],
    calibration: Calibration,
    model_ids: Mapping[str, int],
    options: MappingOptions,
    work_directory: Path,
    colmap_runner: SubprocessRunner,
    progress: ProgressCallback,
) -> ModelSelection:
    """Map the images of `pairs`. Each attempt leaves its models in a subdirectory of `work_directory`."""
    attempts: list[MappingAttempt] = []
    cameras = calibration.assignment.image_cameras
    if colmap_runner.call(is_pure_rotation, pairs, cameras, options.pure_rotation):
        return ModelSelection(attempts)
    components = [part for part in find_components(len(cameras), (pair.pair for pair in pairs)) if len(part) > 1]

    def run_attempt(mapper: MapperName) -> MappingAttempt:
        (directory := work_directory / str(len(attempts))).mkdir()
        with progress(f"Mapping ({mapper})"):
            # pycolmap migrates any database that it opens, which older COLMAP versions then cannot read.
            copy_database(database_path, directory / "database.db", calibration.assignment, model_ids)
            attempts.append(colmap_runner.call(map_database, directory, pairs, calibration, mapper, options))
            (directory / "database.db").unlink()
        return attempts[-1]

    def separate_images(images: Collection[int]) -> Calibration:
        assignment = calibration.assignment.separate_images(images, keeps_prior=False)
        return replace(calibration, assignment=assignment, fitted_images=calibration.fitted_images.difference(images))

    def map_until_complete(mappers: Sequence[MapperName]) -> bool:
        nonlocal calibration
        for mapper in mappers:
            for is_last in (False, True):
                if not (zoomed_images := run_attempt(mapper).zoomed_images):
                    break
                calibration = separate_images(range(len(cameras)) if is_last else zoomed_images)
            else:
                run_attempt(mapper)
            if len(_find_missing_images(attempts[-1], components)) <= options.max_missing_ratio * len(cameras):
                return True
        return False

    mappers = (
        colmap_runner.call(rank_mappers, pairs, calibration.assignment, options)
        if options.mapper == "auto"
        else [options.mapper]
    )
    if not map_until_complete(mappers) and options.tests_sharing:
        # An image with another focal length may not register at all with the shared one.
        best = ModelSelection(attempts).best or attempts[0]
        if images := _find_shared_images(calibration.assignment, _find_missing_images(best, components)):
            calibration = replace(
                calibration, assignment=calibration.assignment.separate_images(images, keeps_prior=False)
            )
            map_until_complete([best.mapper])
    return ModelSelection(attempts)
