"""Loading a reference model and its queries: Aachen Day-Night as it is distributed, or any COLMAP model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from wamcli.colmap.cameras import Camera, check_camera_size, mark_wide_angle_images, read_camera_list, rescale_camera
from wamcli.colmap.model import SparseModel, contains_model, read_model
from wamcli.colmap.nvm import read_nvm
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.errors import InputError
from wamcli.geometry import Size
from wamcli.io.discovery import IMAGE_SUFFIXES
from wamcli.io.image_records import ImageRecord, find_scene_images, read_image_record
from wamcli.io.metadata import describe_unread_pages
from wamcli.io.outputs import read_manifest
from wamcli.io.poses import read_poses
from wamcli.io.scene_listing import find_image_directory, list_scene
from wamcli.io.text import find_listed_file, normalize_name, replace_surrogates

_AACHEN_MODELS = Path("3D-models")
_AACHEN_V1_0_MODEL, _AACHEN_V1_1_MODEL = _AACHEN_MODELS / "aachen_cvpr2018_db.nvm", _AACHEN_MODELS / "aachen_v_1_1"


@dataclass(frozen=True)
class Query:
    record: ImageRecord
    camera: Camera | None  # If None, the intrinsics come from EXIF or are estimated.


@dataclass(frozen=True)
class ReferenceModel:
    image_directory: Path
    model: SparseModel
    records: list[ImageRecord]  # of the model's images, in its order
    model_path: Path  # a directory, or an NVM file
    mask_paths: dict[str, Path] = field(default_factory=dict)  # by normalized name, for all of `image_directory`
    warnings: Sequence[str] = ()

    def select_images(self, image_indices: list[int]) -> "ReferenceModel":
        records = [self.records[index] for index in image_indices]
        return replace(self, model=self.model.select_images(image_indices), records=records)


@dataclass(frozen=True)
class QuerySet:
    reference: ReferenceModel
    queries: list[Query]
    true_poses: dict[str, np.ndarray]  # (3, 4) cam_from_world by query name, where known
    skipped: list[str]  # one message per skipped file
    list_paths: Sequence[Path] = ()  # the query lists and the file of true poses

    @property
    def query_names(self) -> list[str]:
        return [query.record.name for query in self.queries]

    @property
    def input_paths(self) -> list[Path]:
        records = [*self.reference.records, *(query.record for query in self.queries)]
        return [self.reference.model_path, *self.list_paths, *(path for record in records for path in record.paths)]


def get_aachen_version(scene_directory: Path, reference: ReferenceModel) -> str | None:
    """Return the version of Aachen Day-Night that `reference` is from, or None for any other scene."""
    if not (scene_directory / _AACHEN_MODELS).is_dir():
        return None
    return "1.1" if reference.model_path.suffix != ".nvm" and (scene_directory / _AACHEN_V1_1_MODEL).is_dir() else "1.0"


def _find_map_image_directory(scene_directory: Path) -> Path:
    aachen_directories = (scene_directory / name for name in ("images_upright", "images/images_upright"))
    return next(filter(Path.is_dir, aachen_directories), find_image_directory(scene_directory))


def _find_model_path(scene_directory: Path) -> Path:
    candidates = [scene_directory / name for name in (_AACHEN_V1_1_MODEL, "sparse/0", "sparse", ".")]
    if model_directory := next(filter(contains_model, candidates), None):
        return model_directory
    if (scene_directory / _AACHEN_V1_0_MODEL).is_file():
        return scene_directory / _AACHEN_V1_0_MODEL
    raise InputError(
        f"{scene_directory}: has no model in sparse/0 or 3D-models/; pass --model, or see `wam colmap-import --map`"
    )


def find_other_models(model_path: Path) -> list[Path]:
    """Return the models of the other components, which are numbered siblings of `model_path`, such as sparse/1."""
    if not model_path.name.isdecimal():
        return []
    siblings = [path for path in model_path.parent.iterdir() if path.name.isdecimal() and path != model_path]
    return sorted(filter(contains_model, siblings), key=lambda path: int(path.name))


def _find_mask_paths(
    scene_directory: Path, image_directory: Path, model_path: Path, mask_directory: Path | None
) -> dict[str, Path]:
    """The default is the masks with which `wam colmap-import` built the model, or else those in the scene."""
    if not mask_directory and (recorded_path := read_manifest(model_path).get("masks")):
        mask_directory = (model_path.resolve() / recorded_path).resolve()
        if not mask_directory.is_dir():
            raise InputError(f"{mask_directory}: contained the masks of {model_path}, and is missing; pass --masks")
    listing = list_scene(scene_directory, image_directory, mask_directory)
    return {normalize_name(name): path for name, path in listing.masks.items()}


def _check_files_exist(paths: Sequence[Path], listed_in: str) -> None:
    if missing_paths := [path for path in paths if not path.is_file()]:
        others = f", like {len(missing_paths) - 1:,} other images" if missing_paths[1:] else ""
        raise InputError(f"{missing_paths[0]}: is listed in {listed_in} but missing{others}")


def _rescale_cameras(
    model: SparseModel, records: Sequence[ImageRecord], colmap_runner: SubprocessRunner
) -> tuple[SparseModel, list[str]]:
    """Scale the cameras of uniformly resized images. Return the model, and a warning if any camera was scaled."""

    @cache
    def rescale(camera: Camera, size: Size) -> Camera:
        return camera if camera.size == size else colmap_runner.call(rescale_camera, camera, size)

    cameras = list(map(rescale, model.cameras, (record.metadata.stored_size for record in records)))
    for record, camera in zip(records, cameras, strict=True):
        check_camera_size(camera, record)
    changes = [(old.size, new.size) for old, new in zip(model.cameras, cameras, strict=True) if old != new]
    warning = "scaled the cameras of {} map images to the images' size, such as from {}x{} to {}x{}"
    return replace(model, cameras=cameras), [warning.format(len(changes), *old, *new) for old, new in changes[:1]]


def load_reference_model(
    scene_directory: Path,
    colmap_runner: SubprocessRunner,
    model_path: Path | None = None,
    image_directory: Path | None = None,
    mask_directory: Path | None = None,
) -> ReferenceModel:
    """Read the model, and check each of its images against its camera. Paths that are None are found in the scene."""
    if not scene_directory.is_dir():
        raise InputError(f"{scene_directory}: no such directory")
    model_path = model_path or _find_model_path(scene_directory)
    if model_path.suffix == ".nvm":
        model = colmap_runner.call(read_nvm, model_path, model_path.with_name("database_intrinsics.txt"))
    else:
        model = colmap_runner.call(read_model, model_path)
    if len(model.names) < 2:
        raise InputError(f"{model_path}: the model has fewer than 2 images")
    image_directory = image_directory or _find_map_image_directory(scene_directory)
    image_paths = [find_listed_file(name, [image_directory]) for name in model.names]
    _check_files_exist(image_paths, "the model")
    mask_paths = _find_mask_paths(scene_directory, image_directory, model_path, mask_directory)
    records = [
        read_image_record(name, path, mask_paths.get(normalize_name(name)))
        for name, path in zip(model.names, image_paths, strict=True)
    ]
    model, warnings = _rescale_cameras(model, records, colmap_runner)
    records = mark_wide_angle_images(records, model.cameras)
    return ReferenceModel(image_directory, model, records, model_path, mask_paths, warnings)


def _read_query_list(path: Path, directories: Sequence[Path]) -> dict[str, tuple[str, Camera | None]]:
    return read_camera_list(path, lambda name: find_listed_file(name, directories).is_file(), bare_names=True)


def _load_listed_queries(list_path: Path, reference: ReferenceModel, colmap_runner: SubprocessRunner) -> list[Query]:
    """Names are relative to the map's image directory, or else to the list's."""
    directories = [reference.image_directory, list_path.parent]
    entries = colmap_runner.call(_read_query_list, list_path, directories)
    paths = {name: find_listed_file(name, directories) for name in entries}
    for name, (location, _) in entries.items():
        if not paths[name].is_file():
            _check_files_exist(list(paths.values()), location)
    queries = [
        Query(read_image_record(name, paths[name], reference.mask_paths.get(name)), camera)
        for name, (_, camera) in entries.items()
    ]
    for query in queries:
        if query.camera:
            check_camera_size(query.camera, query.record)
    return queries


def _find_default_query_paths(scene_directory: Path) -> list[Path]:
    directory = next(filter(Path.is_dir, [scene_directory / "queries", scene_directory / "query"]), None)
    if directory is None:
        raise InputError(f"{scene_directory}: has no queries/ directory; pass --queries or --hold-out")
    return sorted(directory.glob("*queries_with_intrinsics.txt")) or [directory]


def _load_queries(
    path: Path, reference: ReferenceModel, colmap_runner: SubprocessRunner
) -> tuple[list[Query], list[str]]:
    """Load a directory, an image or a query list. Also return one message per skipped file."""
    if path.is_dir():
        images = find_scene_images(path)
        return [Query(record, None) for record in images.records], images.skipped
    if path.suffix.lower() in IMAGE_SUFFIXES:
        queries = [Query(read_image_record(replace_surrogates(path.name), path), None)]
    else:
        queries = _load_listed_queries(path, reference, colmap_runner)
    records = (query.record for query in queries)
    return queries, [message for record in records for message in describe_unread_pages(record.path, record.metadata)]


def load_query_set(
    scene_directory: Path,
    reference: ReferenceModel,
    query_paths: Sequence[Path],
    truth_path: Path | None,
    colmap_runner: SubprocessRunner,
) -> QuerySet:
    """Each of `query_paths` is a directory, an image or a query list. The defaults are in the scene's queries/."""
    query_paths = query_paths or _find_default_query_paths(scene_directory)
    queries_by_name, skipped = dict[str, Query](), list[str]()
    for path in query_paths:
        queries, messages = _load_queries(path, reference, colmap_runner)
        skipped += messages
        for query in queries:
            if queries_by_name.setdefault(query.record.name, query) != query:
                raise InputError(f"{path}: another query is also named {query.record.name}")
    if not queries_by_name:
        raise InputError(f"{query_paths[0]}: contains no queries" + (f" ({skipped[0]})" if skipped else ""))
    poses_path = truth_path or scene_directory / "queries" / "ground_truth.txt"
    true_poses = read_poses(poses_path, list(queries_by_name)) if truth_path or poses_path.is_file() else {}
    if truth_path and not true_poses:
        raise InputError(f"{truth_path}: names none of the queries")
    list_paths = [*filter(Path.is_file, query_paths), poses_path]
    return QuerySet(reference, list(queries_by_name.values()), true_poses, skipped, list_paths)


def hold_out_queries(reference: ReferenceModel, interval: int) -> QuerySet:
    """Remove every `interval`-th image from `reference`, and make it a query."""
    image_count, model = len(reference.records), reference.model
    query_indices = range(interval - 1, image_count, interval)
    map_indices = [index for index in range(image_count) if index not in query_indices]
    if not query_indices or len(map_indices) < 2:
        raise InputError(f"--hold-out {interval}: the model's {image_count} images are too few for this interval")
    return QuerySet(
        reference.select_images(map_indices),
        [Query(reference.records[index], model.cameras[index]) for index in query_indices],
        {model.names[index]: model.cam_from_world[index] for index in query_indices},
        skipped=[],
    )
