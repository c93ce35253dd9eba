"""The initial camera of an image, from its plausible EXIF tags. Runs in the COLMAP subprocess."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image

from wamcli.io.metadata import ImageMetadata, to_rational

if TYPE_CHECKING:
    import pycolmap

_MAX_JPEG_SIDE_PX = 65_500
_Tag = ExifTags.Base


@dataclass(frozen=True, kw_only=True)
class FocalPriorOptions:
    # The focal length divided by the long side: from a fisheye lens's to the largest that COLMAP's mapper accepts.
    min_focal_ratio: float = 0.15
    max_focal_ratio: float = 10.0
    aspect_ratio_tolerance: float = 0.02  # A larger relative deviation from the sensor's indicates a crop.


_OPTIONS = FocalPriorOptions()


def _load_exif(metadata: ImageMetadata) -> Image.Exif:
    exif = Image.Exif()
    exif.load(metadata.exif)
    return exif


def has_focal_length_tag(metadata: ImageMetadata) -> bool:
    lens_tags = _load_exif(metadata).get_ifd(ExifTags.IFD.Exif)
    return _Tag.FocalLength in lens_tags or _Tag.FocalLengthIn35mmFilm in lens_tags


def _infer_camera_from_exif(exif: Image.Exif, size: tuple[int, int], model: str) -> "pycolmap.Camera":
    """COLMAP cannot read every format, so it is given a blank JPEG with `size` and `exif`."""
    import pycolmap

    with tempfile.TemporaryDirectory() as directory:
        Image.new("L", size).save(Path(directory, "blank.jpg"), exif=exif.tobytes())
        return pycolmap.infer_camera_from_image(Path(directory, "blank.jpg"), {"camera_model": model})


def _rescale_sensor_resolution(lens_tags: dict[int, Any], size: tuple[int, int]) -> bool:
    """Scale FocalPlaneXResolution to `size` in place, as image editors keep the sensor's tags when they resize.

    Return whether the aspect ratio indicates a crop, which makes the scale uncertain.
    """
    if _Tag.FocalPlaneXResolution not in lens_tags or _Tag.ExifImageWidth not in lens_tags:
        return False
    width = float(lens_tags[_Tag.ExifImageWidth])
    if _Tag.ExifImageHeight not in lens_tags:
        scale, is_cropped = 1 if width in size else size[0] / width, False
    else:  # The sides are sorted, as an editor may have rotated the pixels and kept the tags.
        short_side, long_side = sorted((width, float(lens_tags[_Tag.ExifImageHeight])))
        scale = max(max(size) / long_side, min(size) / short_side)
        is_cropped = not math.isclose(
            max(size) / long_side, min(size) / short_side, rel_tol=_OPTIONS.aspect_ratio_tolerance
        )
    lens_tags[_Tag.FocalPlaneXResolution] = to_rational(float(lens_tags[_Tag.FocalPlaneXResolution]) * scale)
    return is_cropped


def estimate_camera(metadata: ImageMetadata, model: str) -> tuple["pycolmap.Camera", float | None]:
    """Return the camera, and the focal length in pixels of a tag that was ignored as implausible, if any."""
    exif, downscale_factor = _load_exif(metadata), math.ceil(max(metadata.stored_size) / _MAX_JPEG_SIDE_PX)
    width, height = (math.ceil(side / downscale_factor) for side in metadata.stored_size)
    lens_tags, ignored_focal_length = exif.get_ifd(ExifTags.IFD.Exif), None
    is_cropped = _rescale_sensor_resolution(lens_tags, (width, height))
    # COLMAP uses the first of these tags that is present; without any, it uses a default focal length.
    for tag in (_Tag.FocalLengthIn35mmFilm, _Tag.FocalPlaneXResolution, _Tag.FocalLength, None):
        if tag and tag not in lens_tags:
            continue
        camera = _infer_camera_from_exif(exif, (width, height), model)
        if not tag or not camera.focal_length_idxs():
            break
        if _OPTIONS.min_focal_ratio <= camera.mean_focal_length() / max(width, height) <= _OPTIONS.max_focal_ratio:
            camera.has_prior_focal_length &= not (is_cropped and tag == _Tag.FocalPlaneXResolution)
            break
        ignored_focal_length = ignored_focal_length or camera.mean_focal_length() * downscale_factor
        del lens_tags[tag]
    # Only some phones include their digital zoom in the focal length, and a fisheye's 35 mm value is not a scale.
    if metadata.zoom_ratio != 1 or camera.is_perspective_fisheye():
        camera.has_prior_focal_length = False
    camera.has_prior_focal_length |= camera.is_spherical()
    if downscale_factor > 1:
        camera.rescale(*metadata.stored_size)
    return camera, ignored_focal_length
