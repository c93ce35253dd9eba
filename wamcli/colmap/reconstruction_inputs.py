"""The options of a reconstruction, and the checks of its inputs and outputs that precede any matching."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

from wamcli.colmap import hloc_files
from wamcli.colmap.calibration import CalibrationOptions
from wamcli.colmap.cameras import CameraAssignment, CameraOptions, make_cameras, mark_wide_angle_images, read_intrinsics
from wamcli.colmap.cycle_consistency import CycleOptions
from wamcli.colmap.database import is_unmodified_database
from wamcli.colmap.mapping import MapperChoice
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.errors import InputError
from wamcli.io.image_records import ImageRecord, SceneImages, find_scene_images
from wamcli.io.images import MAX_WARP_SIDE
from wamcli.io.outputs import WORK_DIRECTORY_NAME, check_output_directory, check_output_file
from wamcli.sfm.options import DEFAULT_SFM_OPTIONS, DoppelgangerOptions, SfmOptions, StaticRegionOptions, TwoViewOptions
from wamcli.sfm.pair_selection import PairMode, PairSelection, read_pair_selection

MODEL_NAME, UNDISTORTED_NAME, HLOC_NAME = "sparse/0", "undistorted", "hloc"  # relative to the output directory
STATIC_MASKS_NAME = f"{WORK_DIRECTORY_NAME}/static-masks"


def get_model_name(index: int) -> str:
    return f"sparse/{index}"


@dataclass(frozen=True)
class ReconstructionOptions:
    """The arguments of `wam colmap-import`."""

    scene_directory: Path
    output_directory: Path
    cameras: CameraOptions = CameraOptions()  # noqa: RUF009
    _: KW_ONLY
    intrinsics_path: Path | None = None
    fixes_intrinsics: bool = False  # those of `intrinsics_path` and `cameras.params`
    mask_directory: Path | None = None
    pair_mode: PairMode = "auto"
    pair_list_path: Path | None = None
    exclude_path: Path | None = None
    mapper: MapperChoice | None = None  # If None, only the database is written.
    undistorts: bool = False
    exports_hloc: bool = False
    overwrite: bool = False
    ray_address: str | None = None
    weights_path: Path | None = None  # only so that no output replaces it
    sfm: SfmOptions = DEFAULT_SFM_OPTIONS
    two_view: TwoViewOptions = TwoViewOptions()  # noqa: RUF009
    static_regions: StaticRegionOptions | None = StaticRegionOptions()  # noqa: RUF009  # If None, none are masked.
    doppelgangers: DoppelgangerOptions | None = DoppelgangerOptions()  # noqa: RUF009  # If None, all links are kept.
    calibration: CalibrationOptions = CalibrationOptions()  # noqa: RUF009
    cycles: CycleOptions = CycleOptions()  # noqa: RUF009

    @property
    def database_path(self) -> Path:
        return self.output_directory / "database.db"

    @property
    def model_directory(self) -> Path:
        return self.output_directory / MODEL_NAME


@dataclass(frozen=True)
class ReconstructionInputs:
    """The validated inputs of a reconstruction."""

    options: ReconstructionOptions  # whose `cameras` include those of `intrinsics_path`
    images: SceneImages
    pair_selection: PairSelection
    assignment: CameraAssignment

    @property
    def paths(self) -> list[Path | None]:
        """The files that no output may replace."""
        options, image_paths = self.options, (path for record in self.images.records for path in record.paths)
        return [
            options.intrinsics_path,
            options.pair_list_path,
            options.exclude_path,
            options.weights_path,
            *image_paths,
        ]

    def check_directory_replaceable(self, name: str) -> None:
        check_output_directory(self.options.output_directory / name, self.paths, self.options.overwrite)

    def check_outputs_replaceable(self) -> None:
        options = self.options
        check_output_file(options.database_path, self.paths, options.overwrite, is_unmodified_database)
        requests = {MODEL_NAME: options.mapper, UNDISTORTED_NAME: options.undistorts, HLOC_NAME: options.exports_hloc}
        for name, is_requested in requests.items():
            if is_requested:
                self.check_directory_replaceable(name)


def check_image_count(images: SceneImages) -> None:
    if len(images.records) < 2:
        cause = f" ({images.skipped[0]})" if images.skipped else ""
        raise InputError(
            f"{images.directory}: at least 2 images are needed, and {len(images.records)} can be read{cause}"
        )


def assign_cameras(
    records: Sequence[ImageRecord], options: CameraOptions, colmap_runner: SubprocessRunner
) -> CameraAssignment:
    assignment = CameraAssignment(records, *colmap_runner.call(make_cameras, records, options))
    return replace(assignment, records=mark_wide_angle_images(records, assignment.image_cameras))


def _check_undistortion_sizes(records: Sequence[ImageRecord]) -> None:
    for record in records:
        if max(record.metadata.size) > MAX_WARP_SIDE:
            raise InputError(f"{record.path}: a side exceeds {MAX_WARP_SIDE:,} px, the limit of --undistort; reduce it")


def load_reconstruction_inputs(options: ReconstructionOptions, colmap_runner: SubprocessRunner) -> ReconstructionInputs:
    """Read the images and lists. Raise InputError for an invalid input, or an output that may not be replaced."""
    images = find_scene_images(options.scene_directory, options.mask_directory)
    check_image_count(images)
    names = {record.name for record in images.records}
    pair_selection = read_pair_selection(options.pair_mode, options.pair_list_path, options.exclude_path, names)
    if options.intrinsics_path:
        explicit_cameras = colmap_runner.call(read_intrinsics, options.intrinsics_path, names)
        options = replace(options, cameras=replace(options.cameras, explicit_cameras=explicit_cameras))
    assignment = assign_cameras(images.records, options.cameras, colmap_runner)
    if options.exports_hloc:
        hloc_files.check_image_names(sorted(names))
    if options.undistorts:
        _check_undistortion_sizes(images.records)
    inputs = ReconstructionInputs(options, images, pair_selection, assignment)
    inputs.check_outputs_replaceable()
    return inputs
