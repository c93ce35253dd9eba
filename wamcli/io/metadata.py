"""Image metadata: size, orientation, camera tags and GPS position."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from wamcli.geometry import make_affine
from wamcli.io.decoding import ImageFile, get_orientation, open_image


def to_rational(value: float) -> IFDRational:
    """Return `value` as an EXIF RATIONAL, with 32-bit terms. COLMAP ignores a tag of another type."""
    fraction = Fraction(min(float(value), 400_000)).limit_denominator(10_000)
    return IFDRational(fraction.numerator, fraction.denominator)


_PANORAMA_TAG = re.compile(rb"""GPano:ProjectionType\s*(>|=\s*["'])\s*equirectangular""", re.IGNORECASE)
_CAMERA_TAGS = [ExifTags.Base.Make, ExifTags.Base.Model]
_LENS_TAG_TYPES: dict[int, Callable[[float], object]] = {
    ExifTags.Base.FocalLength: to_rational,
    ExifTags.Base.FocalLengthIn35mmFilm: math.ceil,
    ExifTags.Base.FocalPlaneXResolution: to_rational,
    ExifTags.Base.FocalPlaneResolutionUnit: math.ceil,
    ExifTags.Base.ExifImageWidth: math.ceil,
    ExifTags.Base.ExifImageHeight: math.ceil,
}


@dataclass(frozen=True)
class ImageMetadata:
    """The properties of an image file that can be read without decoding its pixels."""

    stored_size: tuple[int, int]  # (width, height) before `orientation` is applied
    orientation: int  # EXIF orientation, 1 to 8
    exif: bytes  # only the tags that describe the camera
    gps_position: tuple[float, float, float] | None  # latitude and longitude in degrees, altitude in meters
    page_count: int  # Only the first page or frame is read.
    zoom_ratio: float = 1  # EXIF's DigitalZoomRatio
    has_panorama_tag: bool = False  # XMP's GPano:ProjectionType is "equirectangular".

    @property
    def is_equirectangular(self) -> bool:
        """Whether the image is a panorama of the whole sphere. The tag also survives cropping and reframing."""
        return self.has_panorama_tag and abs(self.stored_size[0] - 2 * self.stored_size[1]) <= 1

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the upright image."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size

    @property
    def is_mirrored(self) -> bool:
        return self.orientation in (2, 4, 5, 7)

    @property
    def stored_from_upright(self) -> np.ndarray:
        """The 3x3 transform from upright to pre-EXIF pixel coordinates."""
        swaps_axes = self.orientation > 4
        flips_axis = np.array([self.orientation in (2, 3, 7, 8), self.orientation in (3, 4, 6, 7)])
        linear = np.diag(np.where(flips_axis, -1, 1)) @ np.eye(2)[:: -1 if swaps_axes else 1]
        return make_affine(linear, np.zeros(2), flips_axis * np.subtract(self.stored_size, 1))


def _parse_gps_position(gps: dict[int, Any]) -> tuple[float, float, float] | None:
    """Return (latitude, longitude, altitude), or None unless all three are present, as in COLMAP."""
    tag = ExifTags.GPS
    try:
        latitude, longitude = (
            float(np.array(gps[angle_tag], float) @ [1, 1 / 60, 1 / 3600])
            * (-1 if gps.get(reference_tag) in ("S", "W") else 1)
            for angle_tag, reference_tag in (
                (tag.GPSLatitude, tag.GPSLatitudeRef),
                (tag.GPSLongitude, tag.GPSLongitudeRef),
            )
        )
        altitude = float(gps[tag.GPSAltitude]) * (-1 if gps.get(tag.GPSAltitudeRef) in (1, b"\1") else 1)
    except (KeyError, ValueError, TypeError):
        return None
    # Cameras without a GPS fix write zeros.
    is_valid = np.isfinite([latitude, longitude, altitude]).all() and (latitude or longitude)
    return (latitude, longitude, altitude) if is_valid else None


def _is_positive_number(value: object) -> bool:
    """Cameras write 0, or the rational 0/0, for an unknown value."""
    return isinstance(value, Real) and 0 < float(value) < math.inf


def read_metadata(source: Path | ImageFile) -> ImageMetadata:
    file = source if isinstance(source, ImageFile) else ImageFile(source)
    with open_image(file) as image:
        exif, camera_exif = image.getexif(), Image.Exif()
        exif_ifd = exif.get_ifd(ExifTags.IFD.Exif)
        camera_exif.update({tag: exif[tag] for tag in _CAMERA_TAGS if isinstance(exif.get(tag), str)})
        camera_exif[ExifTags.IFD.Exif] = {
            tag: convert(exif_ifd[tag])
            for tag, convert in _LENS_TAG_TYPES.items()
            if _is_positive_number(exif_ifd.get(tag))
        }
        position = _parse_gps_position(exif.get_ifd(ExifTags.IFD.GPSInfo))
        # In an MPO container with a JPEG suffix, the additional frames are previews and gain maps.
        has_previews = image.format == "MPO" and file.path.suffix.lower() != ".mpo"
        page_count = 1 if has_previews else getattr(image, "n_frames", 1)
        xmp: Any = image.info.get("xmp") or b""
        zoom_ratio = exif_ifd.get(ExifTags.Base.DigitalZoomRatio, 1)
        return ImageMetadata(
            image.size,
            get_orientation(exif),
            camera_exif.tobytes(),
            position,
            page_count,
            zoom_ratio=float(zoom_ratio) if _is_positive_number(zoom_ratio) else 1,
            has_panorama_tag=bool(_PANORAMA_TAG.search(xmp)),
        )


def describe_unread_pages(path: Path, metadata: ImageMetadata) -> list[str]:
    """Return one message if `path` has pages or frames that are skipped, and none otherwise."""
    if metadata.page_count == 1:
        return []
    return [f"{path}: all but the first of its {metadata.page_count} pages or frames; save each as a file"]
