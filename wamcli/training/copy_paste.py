"""Copy-paste augmentation: a region of one real pair becomes an independently moving foreground of another."""

import cv2
import numpy as np

from wamcli.geometry import get_size, is_inside, make_pixel_grid, sample_nearest
from wamcli.training.pairs import NO_MATCH, TrainingPair, sample_polygon

GRID_STRIDE = 16  # pixels between candidate paste locations


def _sample_paste_location(rng: np.random.Generator, pair: TrainingPair, image_index: int) -> np.ndarray:
    """Prefer regions without a match, such as sky, which provide little supervision."""
    size = get_size(pair.images[image_index])
    grid = make_pixel_grid(size, GRID_STRIDE)
    weights = (1.1 - is_inside(pair.transfer_points(image_index, grid), size)) * is_inside(grid, size, size[0] / 8)
    return rng.choice(grid.reshape(-1, 2), p=weights.ravel() / weights.sum())


def paste_pair(rng: np.random.Generator, background: TrainingPair, foreground: TrainingPair) -> TrainingPair:
    """Paste the covisible region of `foreground` at an independent location in each image of `background`."""
    size, foreground_size = get_size(background.images[0]), get_size(foreground.images[0])
    grid = make_pixel_grid(foreground_size, GRID_STRIDE // 2)
    warped_grid = foreground.transfer_points(0, grid)
    is_covisible = is_inside(warped_grid, foreground_size)
    if not is_covisible.any():
        return background
    images, masks, offsets = [], [], []
    for index, covisible_points in enumerate((grid[is_covisible], warped_grid[is_covisible])):
        centroid = covisible_points.mean(0)
        offset = (_sample_paste_location(rng, background, index) - centroid).round()
        # The two polygons are independent. Otherwise the network would learn to match their contours.
        radius = np.sqrt(covisible_points.var(0).sum()) * rng.uniform(1.3, 2) + GRID_STRIDE
        vertices = (centroid + sample_polygon(rng, radius)).astype(np.int32)
        source_mask = cv2.fillPoly(np.zeros(foreground_size, np.uint8), [vertices], 1)
        translation = np.c_[np.eye(2), offset]
        image, mask = (cv2.warpAffine(array, translation, size) for array in (foreground.images[index], source_mask))
        images.append(cv2.copyTo(image, mask, background.images[index].copy()))
        masks.append(mask > 0)
        offsets.append(offset)

    def transfer_points(index: int, points: np.ndarray) -> np.ndarray:
        is_source_foreground = sample_nearest(masks[index], points)
        foreground_target = foreground.transfer_points(index, points - offsets[index]) + offsets[1 - index]
        target = np.where(is_source_foreground[..., None], foreground_target, background.transfer_points(index, points))
        is_target_foreground = sample_nearest(masks[1 - index], target) & is_inside(target, size)
        is_unmatched = (is_source_foreground != is_target_foreground) & np.isfinite(target[..., 0])
        return np.where(is_unmatched[..., None], NO_MATCH, target)

    def compute_epipolar_lines(index: int, points: np.ndarray) -> np.ndarray:
        if not background.compute_epipolar_lines:
            return np.full((*points.shape[:-1], 3), np.nan)
        is_foreground = sample_nearest(masks[index], points)
        return np.where(is_foreground[..., None], np.nan, background.compute_epipolar_lines(index, points))

    return TrainingPair((images[0], images[1]), transfer_points, compute_epipolar_lines)
