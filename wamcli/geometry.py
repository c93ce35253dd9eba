"""2D transforms as 3x3 matrices, relative poses, and epipolar and angular distances.

Points are (x, y), with the center of the top-left pixel at (0, 0). Sizes are (width, height).
"""

from typing import Any

import cv2
import numpy as np

Size = tuple[int, int]
BORDER_COLOR = (116, 116, 116)  # the mean of the network's input normalization


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a 3x3 homography to (..., 2) `points`."""
    homogeneous = points @ matrix[:, :2].T + matrix[:, 2]
    return homogeneous[..., :2] / homogeneous[..., 2:]


def make_affine(linear: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the transform with this 2x2 `linear` part that maps the point `source` to `target`."""
    matrix = np.eye(3)
    matrix[:2, :2], matrix[:2, 2] = linear, target - linear @ source
    return matrix


def make_rotation(angle: float) -> np.ndarray:
    """Return the 2x2 rotation by `angle` radians."""
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def compute_rotation_angle(linear: np.ndarray) -> float:
    """Return the angle in radians of the rotation nearest to a 2x2 matrix."""
    return float(np.arctan2(linear[1, 0] - linear[0, 1], linear[0, 0] + linear[1, 1]))


def compute_distortion(linear: np.ndarray) -> np.ndarray:
    """Return the largest deviation from the identity of each (..., 2, 2) matrix: 0.1 is 10 % of scale or shear."""
    return abs(linear - np.eye(2)).max((-2, -1))


def fit_affine(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the 2x2 linear part of the least-squares affine transform between two (n, 2) point sets."""
    return np.linalg.lstsq(source - source.mean(0), target - target.mean(0), rcond=None)[0].T


def make_resize_transform(old_size: Size, new_size: Size) -> np.ndarray:
    """Return the transform from an image's pixels to those of its resized copy."""
    corner = np.array([-0.5, -0.5])
    return make_affine(np.diag(np.divide(new_size, old_size)), corner, corner)


def get_size(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def compute_nominal_side(size: Size) -> float:
    """Return the long side; or, beyond an aspect ratio of 2:1, that of a 2:1 image with the same area."""
    return min(max(size), (2 * size[0] * size[1]) ** 0.5)


def is_inside(points: np.ndarray, size: Size, margin: float = 0) -> np.ndarray:
    """Return whether each of (..., 2) `points` is at least `margin` pixels inside the outermost pixel centers."""
    x, y = points[..., 0], points[..., 1]
    return (x >= margin) & (y >= margin) & (x <= size[0] - 1 - margin) & (y <= size[1] - 1 - margin)


def sample_nearest(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the pixel nearest to each of (..., 2) `points`, which are clamped to the image."""
    x, y = (np.fmax(points[..., i], 0).clip(None, get_size(image)[i] - 1).round().astype(int) for i in (0, 1))
    return image[y, x]


def make_pixel_grid(size: Size, stride: int = 1) -> np.ndarray:
    """Return the (rows, columns, 2) coordinates of every `stride`-th pixel, from (0, 0)."""
    return np.stack(np.meshgrid(np.arange(0, size[0], stride), np.arange(0, size[1], stride)), -1).astype(float)


def warp_image(
    image: np.ndarray, new_from_old: np.ndarray, size: Size, border: int = cv2.BORDER_CONSTANT
) -> np.ndarray:
    """Warp `image` by a homography to `size`, downsampling it first where bilinear interpolation would alias."""
    old_from_new = np.linalg.inv(new_from_old)
    center_steps = transform_points(old_from_new, np.array(size) / 2 + [[0, 0], [1, 0], [0, 1]])
    scale = abs(np.linalg.det(center_steps[1:] - center_steps[0])) ** -0.5
    if scale < 0.8:
        old_size = get_size(image)
        reduced_size = (max(1, round(old_size[0] * scale * 1.1)), max(1, round(old_size[1] * scale * 1.1)))
        image = cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA)
        new_from_old = new_from_old @ make_resize_transform(reduced_size, old_size)
    return cv2.warpPerspective(
        image, new_from_old, size, flags=cv2.INTER_LINEAR, borderMode=border, borderValue=BORDER_COLOR
    )


def compute_symmetric_epipolar_distance(essential: Any, rays0: Any, rays1: Any) -> Any:
    """Return the squared symmetric epipolar distance of (n, 3) homogeneous rays, as NumPy arrays or tensors."""
    lines1, lines0 = rays0 @ essential.T, rays1 @ essential
    return (rays1 * lines1).sum(1) ** 2 * (1 / (lines0[:, :2] ** 2).sum(1) + 1 / (lines1[:, :2] ** 2).sum(1))


def compute_relative_pose(first_from_world: np.ndarray, second_from_world: np.ndarray) -> np.ndarray:
    """Return the 3x4 transform from the first camera's coordinates to the second's, given their 3x4 poses."""
    rotation = second_from_world[:, :3] @ first_from_world[:, :3].T
    return np.c_[rotation, second_from_world[:, 3] - rotation @ first_from_world[:, 3]]


def compute_direction_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return the angle in degrees, from 0 to 180, between the translations of two 3x4 poses."""
    first, second = estimate[:, 3], truth[:, 3]
    return float(np.degrees(np.arctan2(np.linalg.norm(np.cross(first, second)), first @ second)))


def compute_rotation_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return the angle in degrees between two 3x4 poses, from the chordal distance, which is precise near 0."""
    chordal_distance = np.linalg.norm(estimate[:, :3] - truth[:, :3])
    return float(np.degrees(2 * np.arcsin(min(1, chordal_distance / 8**0.5))))
