"""COLMAP cameras: parsing, validation and assignment to images.

Intrinsics are in COLMAP pixel coordinates: pre-EXIF, with the center of the top-left pixel at (0.5, 0.5).
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from wamcli.colmap.focal_prior import estimate_camera
from wamcli.errors import InputError
from wamcli.io.image_records import ImageRecord
from wamcli.io.metadata import ImageMetadata
from wamcli.io.text import NameIndex, normalize_name, parse_numbers, read_data_lines

if TYPE_CHECKING:
    import pycolmap

CameraSharing = Literal["auto", "single", "per-folder", "per-image"]
DEFAULT_MODEL, SPHERICAL_MODEL = "SIMPLE_RADIAL", "EQUIRECTANGULAR"
MIN_RESCALE_RATIO = 1.1  # A smaller size ratio indicates undistortion or cropping, not resizing.


@dataclass(frozen=True)
class Camera:
    """The intrinsics of a camera, as a picklable record that does not require pycolmap."""

    model: str  # a COLMAP camera model name, such as "SIMPLE_RADIAL"
    size: tuple[int, int]  # (width, height) in pixels, before the EXIF orientation is applied
    params: tuple[float, ...]  # in COLMAP's order for `model`
    has_prior_focal_length: bool = True  # False if the focal length is a default value and not a prior

    @classmethod
    def from_pycolmap(cls, camera: "pycolmap.Camera") -> Self:
        size = camera.width, camera.height
        return cls(camera.model.name, size, tuple(camera.params.tolist()), camera.has_prior_focal_length)

    @property
    def is_wide_angle(self) -> bool:
        """Whether the projection is too far from a pinhole's for a fundamental matrix."""
        return "FISHEYE" in self.model or self.model in (SPHERICAL_MODEL, "EUCM")

    def to_pycolmap(self) -> "pycolmap.Camera":
        import pycolmap

        camera = pycolmap.Camera(model=self.model, width=self.size[0], height=self.size[1], params=self.params)
        camera.has_prior_focal_length = self.has_prior_focal_length
        return camera


@dataclass(frozen=True)
class CameraOptions:
    model: str | None = None  # If None, each image has its default model.
    sharing: CameraSharing = "auto"
    params: tuple[float, ...] | None = None  # parameters of `model` for every image without an explicit camera
    explicit_cameras: Mapping[str, Camera] = field(default_factory=dict)  # explicit cameras, keyed by image name


@dataclass(frozen=True)
class CameraAssignment:
    """The images of a scene and their cameras: `records[i]` uses `cameras[camera_indices[i]]`."""

    records: Sequence[ImageRecord]
    cameras: Sequence[Camera]
    camera_indices: Sequence[int]
    warnings: Sequence[str] = ()

    @property
    def image_cameras(self) -> list[Camera]:
        return [self.cameras[index] for index in self.camera_indices]

    def separate_images(self, images: Collection[int], keeps_prior: bool = True) -> Self:
        """Give each of `images` its own copy of its camera."""
        keys = [(index, image if image in images else None) for image, index in enumerate(self.camera_indices)]
        indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        cameras = [
            self.cameras[index]
            if image is None or keeps_prior or self.cameras[index].is_wide_angle
            else replace(self.cameras[index], has_prior_focal_length=False)
            for index, image in indices
        ]
        return replace(self, cameras=cameras, camera_indices=[indices[key] for key in keys])


def make_colmap_transform(metadata: ImageMetadata) -> np.ndarray:
    """Return the 3x3 transform from upright pixel coordinates to COLMAP pixel coordinates."""
    return metadata.stored_from_upright + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])


def is_majority_mirrored(records: Sequence[ImageRecord]) -> bool:
    """Return whether most images are stored mirrored. No COLMAP camera relates a mirrored image to a regular one."""
    return 2 * sum(record.metadata.is_mirrored for record in records) > len(records)


def find_mirrored_images(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the images that are stored mirrored relative to the majority."""
    is_mirrored = is_majority_mirrored(records)
    return [record for record in records if record.metadata.is_mirrored != is_mirrored]


def mark_wide_angle_images(records: Sequence[ImageRecord], cameras: Sequence[Camera]) -> list[ImageRecord]:
    """Return `records`, with those marked whose entry of `cameras` is a fisheye or spherical camera."""
    return [
        record.to_wide_angle() if camera.is_wide_angle else record
        for record, camera in zip(records, cameras, strict=True)
    ]


def get_camera_model_ids() -> dict[str, int]:
    import pycolmap

    return {name: int(model) for name, model in pycolmap.CameraModelId.__members__.items() if int(model) >= 0}


def check_camera(camera: Camera, location: str) -> None:
    """Raise InputError, prefixed with `location`, for an invalid model, parameter count or focal length."""
    import pycolmap

    if camera.model not in get_camera_model_ids():
        raise InputError(
            f"{location}: {camera.model!r} is not a camera model; use one of {', '.join(get_camera_model_ids())}"
        )
    default_camera = pycolmap.Camera(model=camera.model)
    parameter_names = default_camera.params_info.replace(" ", "").split(",")
    if len(camera.params) != len(parameter_names):
        raise InputError(
            f"{location}: {camera.model} takes {', '.join(parameter_names)}; got {len(camera.params)} values"
        )
    if camera.model == SPHERICAL_MODEL and camera.size != (1, 1) and camera.params != camera.size:
        raise InputError(f"{location}: the parameters of {SPHERICAL_MODEL} must be the image's width and height")
    if any(camera.params[index] <= 0 for index in default_camera.focal_length_idxs()):
        raise InputError(f"{location}: the focal length must be positive")


def parse_camera(fields: Sequence[str], location: str) -> Camera:
    """Parse the fields MODEL WIDTH HEIGHT PARAMS..."""
    values = parse_numbers(fields[1:], location)
    if len(values) < 2 or (values[:2] % 1).any() or values[:2].min() <= 0:
        raise InputError(f"{location}: after {fields[0]}, expected an integer width and height, then the parameters")
    camera = Camera(fields[0], (int(values[0]), int(values[1])), tuple(values[2:].tolist()))
    check_camera(camera, location)
    return camera


def read_camera_list(
    path: Path, is_name: Callable[[str], object] = lambda _: False, bare_names: bool = False
) -> dict[str, tuple[str, Camera | None]]:
    """Parse lines of `NAME MODEL WIDTH HEIGHT PARAMS...`, as in hloc's query lists. Map names to (location, camera).

    With `bare_names`, a line may consist of a name alone, whose camera is None. `is_name` is as in `read_data_lines`.
    """
    entries: dict[str, tuple[str, Camera | None]] = {}
    model_ids = get_camera_model_ids()
    for location, line in read_data_lines(path, is_name):
        fields = line.split()
        model_index = next((index for index in range(len(fields) - 1, 0, -1) if fields[index] in model_ids), None)
        name, camera = line, None
        if model_index is not None:
            name, camera = line.rsplit(None, len(fields) - model_index)[0], parse_camera(fields[model_index:], location)
        elif not bare_names or not PurePosixPath(line).suffix[1:2].isalpha():
            raise InputError(
                f"{location}: expected NAME MODEL WIDTH HEIGHT PARAMS..., with one of COLMAP's camera models"
            )
        name = normalize_name(name)
        if entries.setdefault(name, (location, camera))[1] != camera:
            raise InputError(f"{location}: {name} is already listed with another camera, at {entries[name][0]}")
    return entries


def rescale_camera(camera: Camera, size: tuple[int, int]) -> Camera:
    """Return `camera` for images resized uniformly to `size`, or unchanged if `size` is not a uniform resize."""
    ratio = max(size) / max(camera.size)
    # The smaller image's short side was rounded, which can change it by one pixel.
    is_uniform = abs(np.multiply(camera.size, ratio) - size).max() <= max(1, ratio)
    if not is_uniform or max(ratio, 1 / ratio) < MIN_RESCALE_RATIO:
        return camera
    colmap_camera = camera.to_pycolmap()
    colmap_camera.rescale(*size)
    return Camera.from_pycolmap(colmap_camera)


def check_camera_size(camera: Camera, record: ImageRecord) -> None:
    """Raise InputError unless `camera.size` is the stored size of the image."""
    if camera.size != record.metadata.stored_size:
        actual_size, expected_size = ("x".join(map(str, size)) for size in (record.metadata.stored_size, camera.size))
        raise InputError(f"{record.path}: is stored as {actual_size}, but its camera is {expected_size}")


def read_intrinsics(path: Path, names: Collection[str]) -> dict[str, Camera]:
    """Return the cameras in the list file `path`, keyed by image name. Every listed image must be in `names`."""
    cameras, name_index = {}, NameIndex(names)
    for listed_name, (location, camera) in read_camera_list(path, name_index.resolve).items():
        if not (name := name_index.resolve(listed_name)) or camera is None:
            raise InputError(f"{location}: {listed_name} is not an image of the scene")
        cameras[name] = camera
    if not cameras:
        raise InputError(f"{path}: lists no cameras")
    return cameras


def _select_model(metadata: ImageMetadata, model: str | None) -> str:
    return model or (SPHERICAL_MODEL if metadata.is_equirectangular else DEFAULT_MODEL)


def infer_camera(metadata: ImageMetadata, model: str | None) -> Camera:
    """Return the initial camera of an image, from its EXIF tags or COLMAP's default focal length.

    Without a `model`, it is EQUIRECTANGULAR for a tagged panorama, and SIMPLE_RADIAL otherwise.
    """
    return Camera.from_pycolmap(estimate_camera(metadata, _select_model(metadata, model))[0])


def get_lens_key(metadata: ImageMetadata) -> Hashable:
    """Return a key that is equal for the images whose metadata does not tell their cameras apart."""
    return metadata.exif, metadata.stored_size, metadata.zoom_ratio, metadata.has_panorama_tag


def _get_sharing_key(record: ImageRecord, options: CameraOptions) -> Hashable:
    """Return a key that is equal for the images that use one camera."""
    if options.sharing == "per-image":
        return record.name
    if record.name in options.explicit_cameras:
        return options.explicit_cameras[record.name]
    if options.sharing == "per-folder":
        return PurePosixPath(record.name).parent
    return None if options.sharing == "single" or options.params else get_lens_key(record.metadata)


def _infer_camera_with_warnings(record: ImageRecord, model: str | None) -> tuple[Camera, list[str]]:
    camera, ignored_focal_length = estimate_camera(record.metadata, _select_model(record.metadata, model))
    causes = []
    if ignored_focal_length:
        causes.append(f"ignored the implausible EXIF focal length of {ignored_focal_length:.1f} px")
    if record.metadata.has_panorama_tag and not record.metadata.is_equirectangular and not model:
        causes.append("ignored the panorama tag, as COLMAP's model needs the whole sphere in a 2:1 image")
    suffix = "in this image and in all with the same tags"
    return Camera.from_pycolmap(camera), [f"{record.path}: {cause}, {suffix}" for cause in causes]


def make_cameras(records: Sequence[ImageRecord], options: CameraOptions) -> tuple[list[Camera], list[int], list[str]]:
    """Return the cameras, the camera index of each record, and a warning for each ignored tag.

    Automatic sharing here follows the metadata alone; `calibrate_cameras` tests it against the matches.
    """
    model = options.model or DEFAULT_MODEL
    if options.params or model not in get_camera_model_ids():
        check_camera(Camera(model, (1, 1), options.params or ()), "--camera-model and --camera-params")
    cameras, warnings = list[Camera](), list[str]()
    indices_by_key, inferred_cameras = dict[Hashable, int](), dict[Hashable, Camera]()
    params_size = next(
        (record.metadata.stored_size for record in records if record.name not in options.explicit_cameras), (1, 1)
    )
    for record in records:
        sharing_key = _get_sharing_key(record, options)
        if indices_by_key.setdefault(sharing_key, len(cameras)) == len(cameras):
            if record.name in options.explicit_cameras:
                cameras.append(options.explicit_cameras[record.name])
            elif options.params:
                cameras.append(Camera(model, params_size, options.params))
                check_camera(cameras[-1], "--camera-params")
            else:
                if (lens_key := get_lens_key(record.metadata)) not in inferred_cameras:
                    inferred_cameras[lens_key], new_warnings = _infer_camera_with_warnings(record, options.model)
                    warnings += new_warnings
                cameras.append(inferred_cameras[lens_key])
        check_camera_size(cameras[indices_by_key[sharing_key]], record)
    return cameras, [indices_by_key[_get_sharing_key(record, options)] for record in records], warnings
