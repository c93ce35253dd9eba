"""Reading images as upright 8-bit RGB arrays, and masks as bool arrays, from any supported format."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from wamcli.errors import InputError
from wamcli.geometry import compute_nominal_side, get_size, make_resize_transform
from wamcli.io.decoding import MAX_PIXEL_COUNT, ImageFile, load_image, open_image
from wamcli.io.raster import convert_to_8_bit, convert_to_mask

MAX_WARP_SIDE = 32_766  # OpenCV's warps index pixels with 16-bit integers.
_LOSSY_FORMATS = ("JPEG", "MPO", "JPEG2000", "WEBP", "AVIF", "HEIF")
_UPRIGHT_FROM_STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ImageInput = str | os.PathLike[str] | np.ndarray | ImageFile


@dataclass(frozen=True)
class DecodedImage:
    pixels: np.ndarray  # (height, width, 3) uint8; covers the whole image, possibly at a reduced size
    size: tuple[int, int]  # (width, height) of the upright original

    @property
    def original_from_pixels(self) -> np.ndarray:
        return make_resize_transform(get_size(self.pixels), self.size)


def check_image(path: Path) -> None:
    """Raise ImageDecodeError if `path` is missing, is not an image or is oversized. Only the header is read."""
    with open_image(ImageFile(path)):
        pass


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return the upright version of `image`, which is stored with the EXIF `orientation`."""
    return image if orientation == 1 else image.transpose(_UPRIGHT_FROM_STORED[orientation])


def _to_image_file(source: str | os.PathLike[str] | ImageFile) -> ImageFile:
    return source if isinstance(source, ImageFile) else ImageFile(Path(source))


def _flatten_transparency(image: Image.Image) -> Image.Image:
    """Return `image` as gray or RGB, composited over white so that the color of transparent pixels is ignored."""
    if image.has_transparency_data:
        rgba, background = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        background.paste(rgba, mask=rgba)
        return background
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _compute_reduced_size(size: tuple[int, int], long_side: int | None) -> tuple[int, int]:
    scale = min(1, long_side / compute_nominal_side(size), MAX_WARP_SIDE / max(size)) if long_side else 1
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _decode_image(file: ImageFile, long_side: int | None) -> DecodedImage:
    loaded = load_image(file, convert_to_8_bit, lambda size: _compute_reduced_size(size, long_side))
    resized = _flatten_transparency(loaded.image).resize(
        _compute_reduced_size(loaded.size, long_side), Image.Resampling.BICUBIC, loaded.box, reducing_gap=2
    )
    upright = apply_orientation(resized, loaded.orientation)
    return DecodedImage(np.array(upright.convert("RGB")), loaded.size[::-1] if loaded.orientation > 4 else loaded.size)


def read_image(source: ImageInput, long_side: int | None = None) -> DecodedImage:
    """Decode a file or a gray or RGB uint8 array, downscaled if its nominal side exceeds `long_side` pixels."""
    if not isinstance(source, np.ndarray):
        return _decode_image(_to_image_file(source), long_side)
    if source.dtype != np.uint8 or not source.size or source.ndim < 2 or source.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"an image array must be uint8, (height, width) or (height, width, 3); got {source.dtype} {source.shape}"
        )
    size = get_size(source)
    if size[0] * size[1] > MAX_PIXEL_COUNT:
        raise InputError(f"an image array exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels")
    image = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    resized = image.resize(_compute_reduced_size(size, long_side), Image.Resampling.BICUBIC, reducing_gap=2)
    return DecodedImage(np.array(resized.convert("RGB")), size)


def _decode_mask(file: ImageFile) -> np.ndarray:
    loaded = load_image(file, convert_to_mask)
    upright = apply_orientation(loaded.image, loaded.orientation)
    if upright.has_transparency_data:
        rgba = np.asarray(upright.convert("RGBA"))
        is_opaque = rgba[..., 3] > 0
        is_nonzero = rgba[..., :3].any(-1) & is_opaque
        # If every opaque pixel is black, the alpha channel alone defines the mask.
        return is_nonzero if is_nonzero.any() or is_opaque.all() else is_opaque
    values = np.asarray(upright if upright.mode in ("1", "L") else upright.convert("RGB"))
    # Lossy compression leaves ringing artifacts in zero regions, so those formats are thresholded.
    return values > values.max() // 2 if loaded.format in _LOSSY_FORMATS else values


def read_mask(source: ImageInput, size: tuple[int, int]) -> np.ndarray:
    """Return a (height, width) bool array that is False where `source` is 0 or transparent.

    Raise InputError unless the upright mask has `size`, the (width, height) of its image.
    """
    if isinstance(source, np.ndarray):
        name, values = "the mask array", source
    else:
        file = _to_image_file(source)
        name, values = str(file.path), _decode_mask(file)
    if values.ndim not in (2, 3) or get_size(values) != size:
        actual_size = "x".join(map(str, values.shape[1::-1]))
        raise InputError(
            f"{name}: is {actual_size}, but its image is {size[0]}x{size[1]}; a mask must have the same size"
        )
    return np.asarray(np.atleast_3d(values).any(-1))
