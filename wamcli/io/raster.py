"""Images as arrays of samples of any depth, and their conversion to 8 bits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

_NOMINAL_MAXIMUM = {"uint16": 65535, "float16": 1, "float32": 1, "float64": 1}


@dataclass(frozen=True, kw_only=True)
class ContrastStretchOptions:
    percentiles: tuple[float, float] = (0.5, 99.5)  # the percentiles of the samples that map to 0 and 255
    min_nominal_range_ratio: float = 0.25  # Samples that span this fraction of the nominal range are not stretched.
    max_samples_per_side: int = 700  # The percentiles are computed on a subsampled grid of this size.


_OPTIONS = ContrastStretchOptions()


@dataclass(frozen=True)
class Raster:
    samples: np.ndarray  # (height, width, 1 or 3)
    is_opaque: np.ndarray  # (height, width) bool
    is_multiband: bool = False  # The bands are not colors, so each is stretched separately.

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """`array` is gray, gray with alpha, RGB or RGBA, channels last."""
        samples = np.atleast_3d(array)
        if samples.shape[2] in (2, 4):
            return cls(samples[..., :-1], samples[..., -1] > 0)
        return cls(samples, np.ones(samples.shape[:2], bool))


def compute_display_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the values of `samples` that map to 0 and 255."""
    if samples.dtype == np.uint8:
        return 0, 255
    values = samples[np.isfinite(samples)].astype(np.float64)
    if not values.size:
        return 0, 1
    low, high = values.min(), values.max()
    # A no-data value, such as -9999 or 0, is the minimum or maximum and can cover most of the image.
    interior = values[(values > low) & (values < high)]
    if interior.size and np.ptp(percentiles := np.percentile(interior, _OPTIONS.percentiles)):
        low, high = percentiles
    maximum = _NOMINAL_MAXIMUM.get(samples.dtype.name)
    if maximum and low >= 0 and high <= maximum and high - low >= _OPTIONS.min_nominal_range_ratio * maximum:
        return 0, maximum
    return float(low), float(high if high > low else low + 1)


def convert_to_8_bit(raster: Raster) -> Image.Image:
    """Return a gray or RGB image in which NaN is black and transparent pixels are white."""
    stride = 1 + max(raster.samples.shape) // _OPTIONS.max_samples_per_side
    subsample = raster.samples[::stride, ::stride][raster.is_opaque[::stride, ::stride]]
    pixels = np.empty(raster.samples.shape, np.uint8)
    for band in range(pixels.shape[2]):
        low, high = compute_display_range(subsample[:, band] if raster.is_multiband else subsample)
        values = raster.samples[..., band].astype(np.result_type(raster.samples.dtype, np.float32))
        np.fmin(np.fmax(values, low, out=values), high, out=values)
        pixels[..., band] = (values - low) * (255 / (high - low)) + 0.5
    pixels[~raster.is_opaque] = 255
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def convert_to_mask(raster: Raster) -> Image.Image:
    """Return a 1-bit image that is 0 where every band is 0 or NaN, or the pixel is transparent."""
    return Image.fromarray(np.nan_to_num(raster.samples).any(-1) & raster.is_opaque)
