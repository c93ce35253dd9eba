"""Training pairs: two augmented square crops with dense ground-truth correspondences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from wamcli.geometry import (
    compute_rotation_angle,
    fit_affine,
    get_size,
    is_inside,
    make_affine,
    make_pixel_grid,
    make_rotation,
    sample_nearest,
    transform_points,
    warp_image,
)
from wamcli.training.depth_views import DepthView
from wamcli.training.photometric import augment_photometric

NO_MATCH = -1e4  # a coordinate outside every crop


@dataclass(frozen=True)
class TrainingPair:
    """Two uint8 RGB crops. Both callables take an image index and points (rows, columns, 2) in that crop.

    `transfer_points` maps the points into the other crop. NaN means unknown, and a point outside that crop has no
    match. Posed views also have `compute_epipolar_lines`, which returns lines (rows, columns, 3) in the other crop.
    They have unit normals, so that the dot product with a homogeneous point is a distance in pixels.
    """

    images: tuple[np.ndarray, np.ndarray]
    transfer_points: Callable[[int, np.ndarray], np.ndarray]
    compute_epipolar_lines: Callable[[int, np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True, kw_only=True)
class CropOptions:
    """Which pairs of posed views are used, and how they are cropped."""

    grid_stride: int = 12  # pixels between the points that measure covisibility
    min_covisible_points: int = 30
    min_area_ratio: float = 0.04  # determinant of the affine transform between the views
    max_anisotropy: float = 4  # ratio of its singular values
    max_scale_ratio: float = 6  # its larger singular value
    min_overlap_ratio: float = 0.07  # of a crop's area
    scale_change_probability: float = 0.35


CROP_OPTIONS = CropOptions()


def _make_translation(offset: np.ndarray) -> np.ndarray:
    return make_affine(np.eye(2), np.zeros(2), offset)


def _sample_homography(
    rng: np.random.Generator, size: int, *, log_scale_std: float, rotation_std: float, tilt_std: float
) -> np.ndarray:
    """Return a random homography about the center of a crop. `rotation_std` is in radians."""
    tilt_axis = make_rotation((rng.uniform(0, np.pi), 0)[rng.integers(2)])
    stretch = np.exp(np.clip(rng.normal(0, tilt_std), -0.5, 0.5))
    similarity = np.exp(rng.normal(0, log_scale_std)) * make_rotation(rng.normal(0, rotation_std))
    matrix, center = np.eye(3), np.full(2, size / 2)
    matrix[:2, :2] = similarity @ tilt_axis @ np.diag([stretch, 1 / stretch]) @ tilt_axis.T
    matrix[2, :2] = np.clip(rng.normal(0, tilt_std, 2), -0.4, 0.4) / size
    return _make_translation(center) @ matrix @ _make_translation(-center)


def _sample_crop_transform(
    rng: np.random.Generator, image: np.ndarray, size: int, linear: np.ndarray, target_point: np.ndarray
) -> np.ndarray:
    """Return the transform from `image` to a crop near `target_point`, shifted into the image as far as it fits."""
    image_size, radius = np.array(get_size(image)), size / 2 / abs(np.linalg.det(linear)) ** 0.5
    center = target_point + rng.uniform(-0.6, 0.6, 2) * radius
    margin = np.minimum(radius, image_size / 2) * rng.uniform(0.8, 1)
    return make_affine(linear, np.clip(center, margin, image_size - margin), np.full(2, size / 2))


def _sample_flip(rng: np.random.Generator) -> np.ndarray:
    return np.diag([rng.choice([-1.0, 1.0]), 1.0])


def _sample_crop_linears(rng: np.random.Generator, size: int, scale_ratio: float, rotation: float) -> list[np.ndarray]:
    """Return the 2x2 part of each view's crop transform. They cancel the views' `scale_ratio` and `rotation`."""
    # Most of the correction downscales the closer view, because upscaling the farther one adds no detail.
    scale = rng.uniform(min(size / 500, 0.75), 1.2) * max(1, size / 470)
    scale *= max(scale_ratio, 1 / scale_ratio) ** rng.uniform(0.1, 0.5)
    flip = _sample_flip(rng)
    orientation = flip @ make_rotation(rng.normal(0, 0.06) if rng.random() < 0.9 else rng.uniform(-np.pi, np.pi))
    linears = [
        orientation * scale * min(1, scale_ratio),
        orientation @ make_rotation(-rotation if abs(rotation) > 0.3 else 0) * scale * min(1, 1 / scale_ratio),
    ]
    if rng.random() < CROP_OPTIONS.scale_change_probability:
        # Near and far objects have different scale ratios within one pair, so no view search can cancel them all.
        downscaled_index, factor = rng.integers(2), 1.3 * 2 ** rng.random()
        return [linear * factor ** (-0.6 if index == downscaled_index else 0.4) for index, linear in enumerate(linears)]
    return linears


def _sample_covisible_crops(
    rng: np.random.Generator, views: tuple[DepthView, DepthView], size: int
) -> list[np.ndarray] | None:
    """Return the homography from each view to its crop, or None if the views or crops fail `CROP_OPTIONS`."""
    options = CROP_OPTIONS
    grid = make_pixel_grid(get_size(views[0].pixels), options.grid_stride)
    warped_grid = views[0].transfer_points(grid, views[1])
    is_covisible = is_inside(warped_grid, get_size(views[1].pixels))
    if is_covisible.sum() < options.min_covisible_points:
        return None
    points = grid[is_covisible], warped_grid[is_covisible]
    affine = fit_affine(*points)
    area_ratio, (max_scale, min_scale) = np.linalg.det(affine), np.linalg.svd(affine, compute_uv=False)
    scale_limit = min(options.max_anisotropy * min_scale, options.max_scale_ratio)
    if area_ratio < options.min_area_ratio or max_scale > scale_limit:
        return None
    scale_ratio = area_ratio**0.5
    linears = _sample_crop_linears(rng, size, scale_ratio, compute_rotation_angle(affine))
    point_index = rng.integers(len(points[0]))
    crop_from_view = [
        _sample_homography(rng, size, log_scale_std=0.19, rotation_std=0.11, tilt_std=0.1)
        @ _sample_crop_transform(rng, view.pixels, size, linear, view_points[point_index])
        for view, linear, view_points in zip(views, linears, points, strict=True)
    ]
    in_crop0, in_crop1 = (is_inside(transform_points(crop_from_view[i], points[i]), (size, size)) for i in (0, 1))
    area_scale = max(abs(np.linalg.det(linears)) * [1, scale_ratio**2])
    overlap_area = (in_crop0 & in_crop1).sum() * options.grid_stride**2 * area_scale
    return None if overlap_area < options.min_overlap_ratio * size * size else crop_from_view


def sample_posed_pair(
    rng: np.random.Generator, views: tuple[DepthView, DepthView], size: int, photometric_strength: float
) -> TrainingPair | None:
    """Crop two views to `size` pixels at a similar scale, as the view search would. None if they overlap too little."""
    crop_from_view = _sample_covisible_crops(rng, views, size)
    if crop_from_view is None:
        return None
    view_sizes = [get_size(view.pixels) for view in views]

    def transfer_points(index: int, points: np.ndarray) -> np.ndarray:
        source = transform_points(np.linalg.inv(crop_from_view[index]), points)
        target = views[index].transfer_points(source, views[1 - index])
        is_outside_target = np.isfinite(target[..., 0]) & ~is_inside(target, view_sizes[1 - index])
        is_unmatched = ~is_inside(source, view_sizes[index]) | is_outside_target
        return np.where(is_unmatched[..., None], NO_MATCH, transform_points(crop_from_view[1 - index], target))

    def compute_epipolar_lines(index: int, points: np.ndarray) -> np.ndarray:
        source = transform_points(np.linalg.inv(crop_from_view[index]), points)
        endpoints = views[index].compute_epipolar_segments(source, views[1 - index])
        near, far = (transform_points(crop_from_view[1 - index], endpoint) for endpoint in endpoints)
        normals = (far - near)[..., ::-1] * [1, -1] + 1e-6  # Without parallax, any line through the point is valid.
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        return np.concatenate([normals, -(normals * near).sum(-1, keepdims=True)], -1)

    image0, image1 = (
        augment_photometric(rng, warp_image(view.pixels, homography, (size, size)), photometric_strength)
        for view, homography in zip(views, crop_from_view, strict=True)
    )
    return TrainingPair((image0, image1), transfer_points, compute_epipolar_lines)


def sample_polygon(rng: np.random.Generator, radius: float) -> np.ndarray:
    """Return the vertices (n, 2) of a random star-shaped polygon around the origin."""
    vertex_count = rng.integers(4, 10)
    angles = 2 * np.pi * (rng.random() + (np.arange(vertex_count) + rng.random(vertex_count)) / vertex_count)
    return radius * rng.uniform(0.6, 1.3, (vertex_count, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)


def sample_layered_pair(
    rng: np.random.Generator, layers: Sequence[tuple[np.ndarray, np.ndarray]], size: int, photometric_strength: float
) -> TrainingPair:
    """Composite planar `layers` back to front, each under its own homographies, for parallax and occlusion.

    A layer is two pixel-aligned images. The first layer is the background; the others are cut to random polygons.
    """
    crop_size = size, size
    global_homographies = [
        _sample_homography(rng, size, log_scale_std=0.18, rotation_std=0.14, tilt_std=0.17) for _ in range(2)
    ]
    crops, layer_maps = np.zeros((2, size, size, 3), np.uint8), np.full((2, size, size), 255, np.uint8)
    layer_homographies = []
    for layer_index, images in enumerate(layers):
        is_foreground, image_size = layer_index > 0, np.array(get_size(images[0]))
        scale = max(rng.uniform(0.7, 1.3), 1.1 * size / image_size.min())
        linear = _sample_flip(rng) * scale
        layer_from_image = _sample_crop_transform(rng, images[0], size, linear, rng.uniform(0, 1, 2) * image_size)
        if is_foreground:
            polygon = rng.uniform(0, size, 2) + sample_polygon(rng, rng.uniform(0.2, 0.45) * size)
        homographies = []
        for index, image in enumerate(images):
            translation = _make_translation(rng.normal(0, 0.08 * size, 2))
            tilt_std = 0.1 if is_foreground else 0.02
            jitter = _sample_homography(rng, size, log_scale_std=0.05, rotation_std=0.03, tilt_std=tilt_std)
            crop_from_layer = translation @ global_homographies[index] @ jitter
            crop_from_image = crop_from_layer @ layer_from_image
            if is_foreground:
                vertices = transform_points(crop_from_layer, polygon).astype(np.int32)
                mask = cv2.fillPoly(np.zeros(crop_size, np.uint8), [vertices], 1) > 0
                warped_image = warp_image(image, crop_from_image, crop_size, cv2.BORDER_REFLECT)
                np.copyto(crops[index], warped_image, where=mask[..., None])
            else:
                mask = cv2.warpPerspective(np.ones(image.shape[:2], np.uint8), crop_from_image, crop_size) > 0
                crops[index] = warp_image(image, crop_from_image, crop_size)
            layer_maps[index][mask] = layer_index
            homographies.append(crop_from_layer)
        layer_homographies.append(homographies)

    def transfer_points(index: int, points: np.ndarray) -> np.ndarray:
        result, source_layers = np.full(points.shape, NO_MATCH), sample_nearest(layer_maps[index], points)
        for layer_index, homographies in enumerate(layer_homographies):
            warped_points = transform_points(homographies[1 - index] @ np.linalg.inv(homographies[index]), points)
            target_layers = sample_nearest(layer_maps[1 - index], warped_points)
            is_covisible = (source_layers == layer_index) & (target_layers == layer_index)
            result[is_covisible] = warped_points[is_covisible]
        return result

    image0, image1 = (augment_photometric(rng, crop, photometric_strength) for crop in crops)
    return TrainingPair((image0, image1), transfer_points)
