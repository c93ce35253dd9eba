"""Affine views: which part of an image the network sees, at which scale, rotation and tilt."""

from dataclasses import dataclass

import numpy as np

from wamcli.geometry import Size, compute_rotation_angle, make_affine, make_rotation
from wamcli.matching.correspondences import Correspondences
from wamcli.network.model import CELL_SIZE, MIN_INPUT_SIDE

MAX_UPSCALE = 2.5
_OVERLAP_AREA_RATIO = 0.85  # the area of an overlap view, over the square of the network size
_UNIT_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class AffineView:
    view_from_image: np.ndarray  # 3x3, affine
    size: Size  # in multiples of CELL_SIZE

    @property
    def image_from_view(self) -> np.ndarray:
        return np.linalg.inv(self.view_from_image)

    @property
    def sample_spacing(self) -> float:
        """Image pixels for each pixel of the view."""
        return float(abs(np.linalg.det(self.view_from_image)) ** -0.5)


ViewPair = tuple[AffineView, AffineView]


def to_image_pixels(matches: Correspondences, views: ViewPair) -> Correspondences:
    return matches.transform(views[0].image_from_view, views[1].image_from_view)


def _make_view(linear: np.ndarray, box_min: np.ndarray, box_max: np.ndarray) -> AffineView:
    """Return the view of a box, whose corners are given after the 2x2 `linear` is applied to the image."""
    size = np.maximum((box_max - box_min + 1e-3) // CELL_SIZE * CELL_SIZE, MIN_INPUT_SIDE).astype(int)
    width, height = size.tolist()
    return AffineView(make_affine(linear, np.zeros(2), (size - 1 - box_min - box_max) / 2), (width, height))


def _compute_bounds(size: Size, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    corners = (_UNIT_CORNERS * size - 0.5) @ linear.T
    return corners.min(0), corners.max(0)


def make_full_view(size: Size, linear: np.ndarray) -> AffineView:
    """Return the view of a whole image of `size` under the 2x2 `linear`."""
    return _make_view(linear, *_compute_bounds(size, linear))


def _compute_rectification(local_affines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a 2x2 matrix for each image that cancels the median local affine. Each takes half of the tilt."""
    scales = np.sqrt(abs(np.linalg.det(local_affines)))
    median_affine = np.median(local_affines / scales[:, None, None], axis=0)
    angle = compute_rotation_angle(median_affine)
    shape = make_rotation(-angle) @ median_affine
    stretches, axes = np.linalg.eigh((shape + shape.T) / 2)
    half_tilt = np.clip(stretches[1] / max(stretches[0], 1e-3), 1, 4) ** 0.25
    stretch = axes @ np.diag([1 / half_tilt, half_tilt]) @ axes.T
    return stretch, np.linalg.inv(stretch) @ make_rotation(-angle) / np.median(scales)


def make_overlap_views(seeds: Correspondences, sizes: tuple[Size, Size], network_size: int, margin: float) -> ViewPair:
    """Return rectified views of the region that contains `seeds`, widened by `margin` times its extent."""
    linears, boxes = _compute_rectification(seeds.local_affines), []
    for points, size, linear in zip((seeds.points0, seeds.points1), sizes, linears, strict=True):
        seed_min, seed_max = np.quantile(points @ linear.T, [0.01, 0.99], axis=0)
        image_min, image_max = _compute_bounds(size, linear)
        padding = margin * max(np.mean(seed_max - seed_min), 0.15 * np.mean(image_max - image_min))
        boxes.append((np.maximum(seed_min - padding, image_min), np.minimum(seed_max + padding, image_max)))
    area = np.mean([np.prod(box_max - box_min) for box_min, box_max in boxes])
    upscale = max(abs(np.linalg.det(linear)) for linear in linears) ** 0.5
    scale = min(network_size * (_OVERLAP_AREA_RATIO / area) ** 0.5, MAX_UPSCALE / upscale)
    view0, view1 = (
        _make_view(scale * linear, scale * box_min, scale * box_max)
        for linear, (box_min, box_max) in zip(linears, boxes, strict=True)
    )
    return view0, view1
