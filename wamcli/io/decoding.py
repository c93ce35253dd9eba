"""Opening image files, and choosing the library that decodes each format."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from wamcli.errors import ImageDecodeError, InputError, is_out_of_memory
from wamcli.io.raster import Raster
from wamcli.io.tiff import TIFF_MAGIC_NUMBERS, TiffImage

MAX_PIXEL_COUNT = 160_000_000
_MAX_TIFF_SAMPLE_COUNT = 4 * MAX_PIXEL_COUNT
# Many RAW files are TIFFs whose first page is a thumbnail, so they are rejected by suffix.
RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".cr3", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"}
# Pillow supports more formats, but some of its plugins run an external program on the file.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "GIF", "AVIF", "JPEG2000")
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_PADDING = b"".join(b"\x55\xaa" * 8 + bytes([0xFF, 0xD0 + index]) for index in range(8))  # with restart markers


@dataclass(frozen=True)
class ImageFile:
    """An image file. If `content` is given, it is decoded instead of the file, and `path` is for messages."""

    path: Path
    content: bytes | None = None

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()


@dataclass(frozen=True)
class LoadedImage:
    """A decoded image, before its EXIF orientation is applied."""

    image: Image.Image  # A JPEG may have been decoded at a reduced size.
    size: tuple[int, int]  # (width, height) at full resolution, before `orientation` is applied
    box: tuple[float, float, float, float] | None  # the region of a reduced `image` that covers the original
    orientation: int  # EXIF orientation, 1 to 8
    format: str | None


def get_orientation(exif: Image.Exif) -> int:
    """Return the EXIF orientation, or 1 if the tag is missing or invalid."""
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _open_stream(stream: BinaryIO) -> Image.Image | TiffImage:
    is_tiff = stream.read(4) in TIFF_MAGIC_NUMBERS
    stream.seek(0)
    if is_tiff:
        return TiffImage(stream)
    try:
        return Image.open(stream, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        import pi_heif  # Imported lazily: the import is slow, and few images need it.

        pi_heif.register_heif_opener()
        return Image.open(stream, formats=["HEIF"])


@contextmanager
def open_image(file: ImageFile) -> Iterator[Image.Image | TiffImage]:
    """Yield the image, not yet decoded. A failure in the block becomes an ImageDecodeError that names the file."""
    path = file.path
    size_limit_message = f"{path}: exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels; downscale the image"
    if path.suffix.lower() in RAW_SUFFIXES:
        raise ImageDecodeError(f"{path}: RAW images are not supported; convert it to JPEG or TIFF")
    try:
        with file.open() as stream:
            if not stream.read(1):
                raise ImageDecodeError(f"{path}: the file is empty")
            stream.seek(0)
            image = _open_stream(stream)
            if image.size[0] * image.size[1] > MAX_PIXEL_COUNT:
                raise ImageDecodeError(size_limit_message)
            if isinstance(image, TiffImage) and image.sample_count > _MAX_TIFF_SAMPLE_COUNT:
                raise ImageDecodeError(f"{path}: exceeds the limit of {_MAX_TIFF_SAMPLE_COUNT:,} samples; remove bands")
            yield image
    except Image.DecompressionBombError as error:
        raise ImageDecodeError(size_limit_message) from error
    except UnidentifiedImageError as error:
        raise ImageDecodeError(f"{path}: not an image, or its header is corrupt") from error
    except Exception as error:  # The exception type depends on the codec.
        if isinstance(error, (InputError, ImportError)) or is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or "the image is truncated or corrupt"
        raise ImageDecodeError(f"{path}: {cause}") from error


def _read_raster(file: ImageFile, image: Image.Image | TiffImage) -> Raster | None:
    """Decode an image that may exceed 8 bits per sample, which Pillow would truncate. Return None for any other."""
    if isinstance(image, TiffImage):
        return image.read_raster()
    arguments = image.tile[0].args if image.format in ("PNG", "PPM") else None  # type: ignore[attr-defined]
    if image.format == "PNG" and ";16" in str(arguments):
        from imagecodecs import png_decode

        return Raster.from_array(png_decode(file.read_bytes()))
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        from imagecodecs import jpeg2k_decode

        return Raster.from_array(jpeg2k_decode(file.read_bytes()))
    if image.format == "PPM" and image.mode == "RGB" and isinstance(arguments, tuple) and arguments[-1] > 255:
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB
        return Raster.from_array(np.asarray(cv2.imdecode(np.frombuffer(file.read_bytes(), np.uint8), flags)))
    return Raster.from_array(np.asarray(image)) if image.mode.startswith(("I", "F")) else None


def _load_jpeg_without_end_marker(file: ImageFile) -> Image.Image:
    """Decode a JPEG that lacks its EOI marker. Raise OSError if pixel data is missing too.

    The pixel data is complete only if the decoded image is independent of the bytes appended to it.
    """
    content = file.read_bytes().removesuffix(b"\xff")
    unpadded_image, padded_image = (
        Image.open(io.BytesIO(content + padding + _JPEG_END_MARKER), formats=["JPEG"])
        for padding in (b"", _JPEG_PADDING)
    )
    if unpadded_image.tobytes() != padded_image.tobytes():
        raise OSError("truncated JPEG")
    return unpadded_image


def _open_tiff_with_pillow(file: ImageFile, tiff: TiffImage) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file.read_bytes()), formats=["TIFF"])
    except UnidentifiedImageError as error:
        message = f"this TIFF sample format ({tiff.description}) is not supported; convert it to gray or RGB"
        raise ImageDecodeError(f"{file.path}: {message}") from error


def load_image(
    file: ImageFile,
    convert_raster: Callable[[Raster], Image.Image],
    get_min_size: Callable[[tuple[int, int]], tuple[int, int]] = lambda size: size,
) -> LoadedImage:
    """Decode the first page of `file`. High-bit-depth and multi-band images pass through `convert_raster`.

    `get_min_size` maps the stored size to the minimum size required, so that a JPEG can use faster DCT downscaling.
    """
    with open_image(file) as source_image:
        size, box = source_image.size, None
        if raster := _read_raster(file, source_image):
            return LoadedImage(
                convert_raster(raster), size, box, get_orientation(source_image.getexif()), source_image.format
            )
        image = _open_tiff_with_pillow(file, source_image) if isinstance(source_image, TiffImage) else source_image
        if image.format in ("JPEG", "MPO"):
            _, box = image.draft(None, get_min_size(size)) or (None, None)
            try:
                image.load()
            except OSError:
                image, box = _load_jpeg_without_end_marker(file), None
        image.load()  # Pillow applies a TIFF's orientation here, and removes the tag.
        return LoadedImage(
            image, size if box else image.size, box, get_orientation(image.getexif()), source_image.format
        )
