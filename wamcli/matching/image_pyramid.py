"""One image, prepared for matching at any scale."""

from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np
import torch

from wamcli.geometry import (
    BORDER_COLOR,
    Size,
    compute_nominal_side,
    get_size,
    is_inside,
    make_resize_transform,
    sample_nearest,
    transform_points,
)
from wamcli.io.images import DecodedImage
from wamcli.matching.packed_pyramid import BandpassPyramid, GrayPyramid, build_pyramid, select_level

_CONTRAST_MAP_SIDE = 500


class ImagePyramid:
    """Its coordinates are pixels of `decoded.pixels`, which may be smaller than the original."""

    def __init__(self, decoded: DecodedImage, mask: np.ndarray | None, device: torch.device | None = None) -> None:
        """`mask` is bool, at the original's size. With a `device`, patches are aligned there by torch."""
        self.decoded, self.mask, self.device = decoded, mask, device
        self.size = get_size(decoded.pixels)

    @cached_property
    def levels(self) -> list[np.ndarray]:
        return build_pyramid(self.decoded.pixels)

    @cached_property
    def gray(self) -> GrayPyramid:
        return GrayPyramid.from_levels(self.levels)

    @cached_property
    def bandpass(self) -> BandpassPyramid:
        bandpass = BandpassPyramid.from_gray(self.gray)
        if self.device is None:
            return bandpass
        pixels, table = (torch.from_numpy(array).to(self.device) for array in (bandpass.pixels, bandpass.table))
        return replace(bandpass, device_tensors=(pixels, table))

    @property
    def nbytes(self) -> int:
        """Including the three pyramids and the corner responses, which take about nine times the decoded image."""
        return 9 * self.decoded.pixels.nbytes + (0 if self.mask is None else self.mask.nbytes)

    def render(self, view_from_image: np.ndarray, size: Size) -> np.ndarray:
        """Return the RGB image of `size` under an affine transform, sampled from the level that avoids aliasing."""
        sample_spacing = abs(np.linalg.det(view_from_image)) ** -0.5
        level = self.levels[select_level(sample_spacing, len(self.levels), rounding_offset=0.1)]
        matrix = view_from_image @ make_resize_transform(get_size(level), self.size)
        return cv2.warpAffine(level, matrix[:2], size, flags=cv2.INTER_LINEAR, borderValue=BORDER_COLOR)

    @cached_property
    def _contrast_map(self) -> np.ndarray:
        gray = self.gray.get_level_at(max(1.0, compute_nominal_side(self.size) / _CONTRAST_MAP_SIDE))
        return cv2.blur(abs(gray - cv2.blur(gray, (7, 7))), (15, 15))

    def is_textured(self, points: np.ndarray, min_contrast: float) -> np.ndarray:
        """Return whether the local contrast at `points` exceeds `min_contrast`, in the units of `GrayPyramid`."""
        map_from_image = make_resize_transform(self.size, get_size(self._contrast_map))
        return sample_nearest(self._contrast_map, transform_points(map_from_image, points)) > min_contrast

    def is_valid(self, points: np.ndarray) -> np.ndarray:
        """Return whether `points` are inside the image and not masked."""
        is_valid = is_inside(points, self.size)
        if self.mask is None:
            return is_valid
        return is_valid & sample_nearest(self.mask, transform_points(self.decoded.original_from_pixels, points))


ImagePair = tuple[ImagePyramid, ImagePyramid]
