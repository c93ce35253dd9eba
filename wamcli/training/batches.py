"""Converts training pairs to batches of images and loss targets. It uses only the CPU, so it can run in workers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from wamcli.geometry import get_size, is_inside, make_pixel_grid, sample_nearest
from wamcli.network.fine import WINDOW_TOKEN_COUNT, compute_token_offsets
from wamcli.network.model import CELL_SIZE
from wamcli.training.pair_sources import PairMixture
from wamcli.training.pairs import TrainingPair

UNKNOWN_OFFSET = 1e4  # pixels; a target offset so large that the fine loss ignores it


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    max_matched_cells: int = 768  # per image, as are the next two
    max_unmatched_cells: int = 192
    max_epipolar_cells: int = 192
    max_windows: int = 192  # per pair
    unmatched_weight: float = 0.35  # total loss weight of the unmatched cells; the matched cells total about 1
    epipolar_weight: float = 0.35
    min_texture: float = 0.7  # mean absolute band-pass response, in gray levels
    channel_permutation_probability: float = 0.35


BATCH_OPTIONS = BatchOptions()


class CoarseTargets(NamedTuple):
    """Sampled cells of one image of each pair, padded with zero weights to a fixed count."""

    cells: Tensor  # (pairs, k) flat indices
    target_cells: Tensor  # (pairs, k, 4): the other image's cells around the true correspondence
    weights: Tensor  # (pairs, k, 5): for those four cells and the dustbin
    epipolar_cells: Tensor  # (pairs, m): cells of unknown depth, supervised only by their epipolar lines
    epipolar_lines: Tensor  # (pairs, m, 3), in the other image's cell coordinates
    epipolar_weights: Tensor  # (pairs, m)


class FineTargets(NamedTuple):
    pair_indices: Tensor  # (windows,)
    cells0: Tensor  # (windows, 2) as (column, row)
    cells1: Tensor
    target_offsets: Tensor  # (windows, 25, 2): each first-window token's match, in pixels from the second's center


class Batch(NamedTuple):
    images: tuple[Tensor, Tensor]  # (pairs, size, size, 3) uint8
    coarse: tuple[CoarseTargets, CoarseTargets]
    fine: FineTargets | None

    def to_tensors(self, device: torch.device) -> list[Tensor]:
        """Return all tensors on `device`, in the order that `from_tensors` reads."""
        groups = self.images, *self.coarse, self.fine or ()
        return [tensor.to(device, non_blocking=True) for group in groups for tensor in group]

    @staticmethod
    def from_tensors(tensors: Sequence[Tensor]) -> "Batch":
        images0, images1, *targets = tensors
        field_count = len(CoarseTargets._fields)
        coarse = CoarseTargets(*targets[:field_count]), CoarseTargets(*targets[field_count : 2 * field_count])
        fine = targets[2 * field_count :]
        return Batch((images0, images1), coarse, FineTargets(*fine) if fine else None)


def _pad_arrays(length: int, *arrays: np.ndarray, value: float = 0) -> tuple[Tensor, ...]:
    """Pad the first axis to `length`, because a CUDA graph replays only fixed shapes."""
    paddings = (np.full((length - len(array), *array.shape[1:]), value, array.dtype) for array in arrays)
    return tuple(torch.from_numpy(np.concatenate(parts)) for parts in zip(arrays, paddings, strict=True))


def _sample_indices(rng: np.random.Generator, mask: np.ndarray, max_count: int) -> np.ndarray:
    return rng.permutation(np.flatnonzero(mask))[:max_count]


def _measure_texture(image: np.ndarray) -> np.ndarray:
    """Return the mean absolute band-pass response around each cell. Downsampling first removes most of the noise."""
    gray = cv2.pyrDown(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)).astype(np.float32)
    return cv2.blur(abs(gray - cv2.blur(gray, (5, 5))), (9, 9))[:: CELL_SIZE // 2, :: CELL_SIZE // 2]


def _compute_cell_warps(pair: TrainingPair) -> list[np.ndarray]:
    """Return, per image, each cell's correspondence (rows, columns, 2) in the other image's cell coordinates.

    Matches of textureless cells are ambiguous, so they become NaN (unknown).
    """
    warps, textures = [], [_measure_texture(image) for image in pair.images]
    for index, image in enumerate(pair.images):
        warp = pair.transfer_points(index, make_pixel_grid(get_size(image), CELL_SIZE)) / CELL_SIZE
        texture = np.minimum(textures[index], sample_nearest(textures[1 - index], warp))
        is_ambiguous = (texture < BATCH_OPTIONS.min_texture) & is_inside(warp, get_size(warp))
        warps.append(np.where(is_ambiguous[..., None], np.nan, warp))
    return warps


def _sample_epipolar_targets(
    rng: np.random.Generator, pair: TrainingPair, image_index: int, warp: np.ndarray
) -> tuple[Tensor, ...]:
    """Without these targets, no loss would penalize false matches on sky, people and occlusions in real pairs."""
    max_count, compute_lines = BATCH_OPTIONS.max_epipolar_cells, pair.compute_epipolar_lines
    grid = make_pixel_grid(get_size(pair.images[image_index]), CELL_SIZE).reshape(-1, 2)
    cells = _sample_indices(rng, np.isnan(warp[..., 0]), max_count if compute_lines else 0)
    lines = compute_lines(image_index, grid[cells]) / [1, 1, CELL_SIZE] if compute_lines else np.zeros((0, 3))
    weights = np.isfinite(lines).all(1) * BATCH_OPTIONS.epipolar_weight / max_count
    return _pad_arrays(max_count, cells, np.nan_to_num(lines).astype(np.float32), np.asarray(weights, np.float32))


def _sample_cell_targets(rng: np.random.Generator, warp: np.ndarray) -> tuple[Tensor, ...]:
    options, grid_size, warp = BATCH_OPTIONS, get_size(warp), warp.reshape(-1, 2)
    matched = _sample_indices(rng, is_inside(warp, grid_size), options.max_matched_cells)
    is_unmatched = np.isfinite(warp[:, 0]) & ~is_inside(warp, grid_size, -1)
    unmatched = _sample_indices(rng, is_unmatched, options.max_unmatched_cells)
    top_left = np.minimum(warp[matched].astype(int), np.subtract(grid_size, 2))
    corners = top_left[:, None] + [[0, 0], [1, 0], [0, 1], [1, 1]]
    corner_weights = (1 - abs(corners - warp[matched, None])).prod(-1) ** 2
    weights = np.zeros((len(matched) + len(unmatched), 5), np.float32)
    # All pairs have about the same total weight, except those with very few matched cells.
    weights[: len(matched), :4] = corner_weights / corner_weights.sum(1, keepdims=True) / (len(matched) + 20)
    weights[len(matched) :, 4] = options.unmatched_weight / options.max_unmatched_cells
    target_cells = np.pad(corners @ [1, grid_size[0]], ((0, len(unmatched)), (0, 0)))
    length = options.max_matched_cells + options.max_unmatched_cells
    return _pad_arrays(length, np.r_[matched, unmatched], target_cells, weights)


def _sample_coarse_targets(
    rng: np.random.Generator, pairs: Sequence[TrainingPair], image_index: int, warps: Sequence[np.ndarray]
) -> CoarseTargets:
    pair_targets = [
        _sample_cell_targets(rng, warp) + _sample_epipolar_targets(rng, pair, image_index, warp)
        for pair, warp in zip(pairs, warps, strict=True)
    ]
    return CoarseTargets(*map(torch.stack, zip(*pair_targets, strict=True)))


def _sample_window_targets(
    rng: np.random.Generator, pair_index: int, pair: TrainingPair, warp: np.ndarray
) -> tuple[Tensor, ...]:
    max_count = BATCH_OPTIONS.max_windows
    rows, columns = np.divmod(_sample_indices(rng, is_inside(warp, get_size(warp)), max_count), warp.shape[1])
    cells0 = np.stack([columns, rows], 1)
    # Jitter simulates the coarse stage, which sometimes selects the second nearest cell.
    cells1 = (warp[rows, columns] + rng.uniform(-0.2, 0.2, cells0.shape)).round().astype(np.int64)
    token_points = CELL_SIZE * cells0[:, None] + 2.0 * compute_token_offsets(torch.arange(WINDOW_TOKEN_COUNT)).numpy()
    offsets = pair.transfer_points(0, token_points) - CELL_SIZE * cells1[:, None] if len(rows) else token_points
    offsets = np.nan_to_num(offsets, nan=UNKNOWN_OFFSET).astype(np.float32)
    windows = _pad_arrays(max_count, np.full(len(rows), pair_index), cells0, cells1)
    return windows + _pad_arrays(max_count, offsets, value=UNKNOWN_OFFSET)


def _permute_channels(rng: np.random.Generator, pair: TrainingPair) -> TrainingPair:
    """One permutation for both images preserves the pair's difficulty, and makes a scene harder to memorize."""
    if rng.random() > BATCH_OPTIONS.channel_permutation_probability:
        return pair
    permutation = rng.permutation(np.eye(3))
    image0, image1 = (cv2.transform(image, permutation) for image in pair.images)
    return replace(pair, images=(image0, image1))


def sample_batch(rng: np.random.Generator, mixture: PairMixture, size: int, pair_count: int, fine: bool) -> Batch:
    """Sample `pair_count` pairs of square crops of `size` pixels. `fine` adds the targets of the fine loss."""
    pairs = [_permute_channels(rng, mixture.sample_pair(rng, size)) for _ in range(pair_count)]
    warps = list(zip(*map(_compute_cell_warps, pairs), strict=True))
    images0, images1 = (torch.from_numpy(np.stack([pair.images[index] for pair in pairs])) for index in (0, 1))
    coarse0, coarse1 = (_sample_coarse_targets(rng, pairs, index, warps[index]) for index in (0, 1))
    if not fine:
        return Batch((images0, images1), (coarse0, coarse1), None)
    windows = [_sample_window_targets(rng, index, pair, warps[0][index]) for index, pair in enumerate(pairs)]
    return Batch((images0, images1), (coarse0, coarse1), FineTargets(*map(torch.cat, zip(*windows, strict=True))))
