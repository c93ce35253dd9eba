"""Image pyramids, with all levels packed into one array for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np

from wamcli.geometry import Size, get_size

if TYPE_CHECKING:
    from torch import Tensor

LEVELS_PER_OCTAVE = 2
_MIN_LEVEL_SIDE = 48
_BANDPASS_SATURATION = 0.06  # in the units of `GrayPyramid`; stronger responses are normalized to about this


def build_pyramid(pixels: np.ndarray) -> list[np.ndarray]:
    """Return `pixels` and its downsampled copies, LEVELS_PER_OCTAVE for each halving."""
    levels, (width, height) = [pixels], get_size(pixels)
    while max(levels[-1].shape) > _MIN_LEVEL_SIDE:
        scale = 2 ** (-len(levels) / LEVELS_PER_OCTAVE)
        size = max(2, round(width * scale)), max(2, round(height * scale))
        levels.append(cv2.resize(levels[max(0, len(levels) - LEVELS_PER_OCTAVE)], size, interpolation=cv2.INTER_AREA))
    return levels


def select_level(sample_spacing: float, level_count: int, rounding_offset: float = 0.5) -> int:
    """Return the index of the level for samples that are `sample_spacing` pixels apart."""
    return int(np.clip(LEVELS_PER_OCTAVE * np.log2(sample_spacing) + rounding_offset, 0, level_count - 1))


@dataclass(frozen=True)
class PackedPyramid:
    pixels: np.ndarray  # all levels, flattened and concatenated
    table: np.ndarray  # (levels, 3): offset, width, height

    @property
    def size(self) -> Size:
        return get_size(self.get_level(0))

    def get_level(self, index: int) -> np.ndarray:
        offset, width, height = self.table[index]
        return self.pixels[offset : offset + width * height].reshape(height, width)


@dataclass(frozen=True)
class GrayPyramid(PackedPyramid):
    """sqrt(gray + 4), from 2 to 16, which equalizes noise and contrast between shadow and sunlight."""

    _corner_responses: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_levels(cls, levels: Sequence[np.ndarray]) -> Self:
        square_roots = np.sqrt(np.arange(256, dtype=np.float32) + 4)
        offsets = np.cumsum([0] + [level.shape[0] * level.shape[1] for level in levels])
        table = np.array([(offset, *get_size(level)) for offset, level in zip(offsets, levels, strict=False)])
        pyramid = cls(np.empty(offsets[-1], np.float32), table)
        for index, level in enumerate(levels):
            gray = cv2.LUT(cv2.cvtColor(level, cv2.COLOR_RGB2GRAY), square_roots)
            cv2.GaussianBlur(gray, (3, 3), 0.6, pyramid.get_level(index))
        return pyramid

    def get_level_at(self, sample_spacing: float) -> np.ndarray:
        return self.get_level(select_level(sample_spacing, len(self.table)))

    def get_corner_response(self, sample_spacing: float) -> np.ndarray:
        """Return the Shi-Tomasi response of the level for `sample_spacing`. It is cached for later passes and pairs."""
        index = select_level(sample_spacing, len(self.table))
        if index not in self._corner_responses:
            self._corner_responses[index] = cv2.cornerMinEigenVal(self.get_level(index), 5)
        return self._corner_responses[index]


@dataclass(frozen=True)
class BandpassPyramid(PackedPyramid):
    """The highest frequencies of each level, with their local contrast normalized. Patches are aligned on these.

    A gray patch is dominated by its shading and its strongest edge, which move with the illumination.
    """

    device_tensors: "tuple[Tensor, Tensor] | None" = None  # copies of both arrays, for alignment on a GPU

    @classmethod
    def from_gray(cls, gray: GrayPyramid) -> Self:
        pyramid = cls(np.empty_like(gray.pixels), gray.table)
        for index in range(len(gray.table)):
            level, bandpass = gray.get_level(index), pyramid.get_level(index)
            np.subtract(level, cv2.GaussianBlur(level, (5, 5), 1.05), bandpass)
            energy = cv2.GaussianBlur(bandpass * bandpass, (9, 9), 2.1)
            bandpass /= np.sqrt(1 + energy / _BANDPASS_SATURATION**2)
        return pyramid
