"""MegaDepth pairs as the published recipe reads them, and their ground-truth correspondences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wamcli.errors import InputError
from wamcli.evaluation.megadepth import SceneIndex
from wamcli.geometry import compute_symmetric_epipolar_distance, get_size
from wamcli.io.images import read_image
from wamcli.matching.reference import resize_for_reference
from wamcli.network.fine import WINDOW_SIZE, WINDOW_TOKEN_COUNT, compute_token_offsets
from wamcli.network.model import CELL_SIZE, normalize_image, pad_to_square

PADDED_DEPTH_SIZE = 2000  # pixels; the published recipe pads depth maps to this square
MAX_RELATIVE_DEPTH_ERROR = 0.2
MIN_BASELINE = 1e-6  # in scene units; below it, the epipolar lines are undefined


@dataclass(frozen=True)
class MegaDepthView:
    image: Tensor  # (size, size, 3), normalized and padded
    mask: Tensor  # (rows, columns) of cells; false on the padding
    scale: Tensor  # original pixels per network pixel, as (x, y)
    depth: Tensor  # at the original resolution; 0 if unknown
    intrinsics: Tensor  # (3, 3), in original pixels
    other_from_camera: Tensor  # (3, 4): the pose relative to the pair's other view

    def to(self, device: torch.device) -> "MegaDepthView":
        return replace(self, **{name: value.to(device) for name, value in vars(self).items()})

    def sample_depth(self, pixels: Tensor) -> Tensor:
        """Return the depth at `pixels` (..., 2), which are truncated to integers; 0 outside the depth map."""
        x, y = pixels.nan_to_num(-1).clamp(-1, 1e5).long().unbind(-1)
        height, width = self.depth.shape
        in_bounds = (x >= 0) & (y >= 0) & (x < width) & (y < height)
        return self.depth[y.clamp(0, height - 1), x.clamp(0, width - 1)] * in_bounds

    def compute_rays(self, points: Tensor) -> Tensor:
        """Return the homogeneous normalized coordinates (..., 3) of `points` (..., 2) in original pixels."""
        return torch.cat([points, torch.ones_like(points[..., :1])], -1) @ self.intrinsics.inverse().T


MegaDepthPair = tuple[MegaDepthView, MegaDepthView]


class MegaDepthPairs(Dataset[MegaDepthPair]):
    """Indexed by (scene index, pair index). Images are resized to a long side of `size` pixels."""

    def __init__(self, scenes: Sequence[SceneIndex], size: int) -> None:
        self.scenes, self.size = scenes, size

    def _load_view(self, scene: SceneIndex, image_index: int, other_index: int) -> MegaDepthView:
        original = read_image(scene.root / scene.image_paths[image_index])
        pixels = resize_for_reference(original.pixels, self.size)
        image, mask = pad_to_square(normalize_image(torch.from_numpy(pixels)))
        depth_path = scene.root / scene.depth_paths[image_index]
        try:
            with h5py.File(depth_path) as file:
                depth = np.array(file["depth"])
        except (OSError, KeyError) as error:
            raise InputError(f"{depth_path}: missing, or not an HDF5 file with a `depth` dataset") from error
        relative_pose = scene.cam_from_world[other_index] @ np.linalg.inv(scene.cam_from_world[image_index])
        arrays = np.divide(original.size, get_size(pixels)), depth, scene.intrinsics[image_index], relative_pose[:3]
        return MegaDepthView(image, mask, *(torch.tensor(np.asarray(array, np.float32)) for array in arrays))

    def __getitem__(self, key: tuple[int, int]) -> MegaDepthPair:
        scene_index, pair_index = key
        scene = self.scenes[scene_index]
        index0, index1 = scene.pairs[pair_index]
        return self._load_view(scene, index0, index1), self._load_view(scene, index1, index0)


def warp_points(source: MegaDepthView, target: MegaDepthView, points: Tensor) -> tuple[Tensor, Tensor]:
    """Reproject `points` (..., 2) from `source` to `target`, in original pixels. Also return a validity mask."""
    depth, pose = source.sample_depth(points.round()), source.other_from_camera
    camera_points = (source.compute_rays(points) * depth[..., None]) @ pose[:, :3].T + pose[:, 3]
    warped_points = (camera_points @ target.intrinsics.T)[..., :2] / (camera_points[..., 2:] + 1e-4)
    target_depth = target.sample_depth(warped_points)
    in_bounds = ((warped_points > 0) & (warped_points < PADDED_DEPTH_SIZE - 1)).all(-1)
    is_consistent = (target_depth - camera_points[..., 2]).abs() / target_depth < MAX_RELATIVE_DEPTH_ERROR
    return warped_points, (depth != 0) & in_bounds & is_consistent


def unravel_cells(flat_indices: Tensor, column_count: int) -> Tensor:
    """Return (..., 2) cells as (column, row)."""
    return torch.stack([flat_indices % column_count, flat_indices // column_count], -1)


def compute_coarse_positives(pair: MegaDepthPair) -> Tensor:
    """Return the ground-truth matches of both directions, as (n, 2) flat cell indices."""
    matches = []
    for source, target in (pair, pair[::-1]):
        column_count = len(source.mask)
        source_indices = torch.arange(source.mask.numel(), device=source.mask.device)
        points = CELL_SIZE * unravel_cells(source_indices, column_count) * source.scale * source.mask.view(-1, 1)
        warped_points, is_valid = warp_points(source, target, points)
        cells = (warped_points / (CELL_SIZE * target.scale)).round().long()
        target_indices = cells[:, 1] * column_count + cells[:, 0]
        is_valid &= ((cells >= 0) & (cells < column_count)).all(1) & (target_indices != 0)
        matches.append(torch.stack([source_indices, target_indices], 1)[is_valid])
    return torch.cat([matches[0], matches[1].flip(1)]).unique(dim=0)


def compute_fine_positives(pair: MegaDepthPair, cells: tuple[Tensor, Tensor]) -> Tensor:
    """Return (n, 25, 25) for the windows at `cells`: true if two tokens reproject onto each other."""
    tokens = torch.arange(WINDOW_TOKEN_COUNT, device=cells[0].device)
    target_tokens = []
    for index in (0, 1):
        source, target = pair[index], pair[1 - index]
        points = CELL_SIZE * cells[index][:, None] + 2 * compute_token_offsets(tokens)
        warped_points, _ = warp_points(source, target, points * (points >= 0).all(-1, keepdim=True) * source.scale)
        offsets = warped_points / target.scale - CELL_SIZE * cells[1 - index][:, None]
        coordinates = (offsets / 2).round() + WINDOW_SIZE // 2
        in_window = ((coordinates >= 0) & (coordinates < WINDOW_SIZE)).all(-1)
        target_tokens.append(torch.where(in_window, coordinates[..., 1] * WINDOW_SIZE + coordinates[..., 0], 0))
    is_mutual = (target_tokens[0][:, :, None] == tokens) & (target_tokens[1][:, None] == tokens[:, None])
    return is_mutual & (tokens[:, None] != 0)


def compute_epipolar_errors(pair: MegaDepthPair, points0: Tensor, points1: Tensor) -> Tensor:
    """Return the squared symmetric epipolar distance, in normalized coordinates, of (n, 2) original pixels."""
    rotation, translation = pair[0].other_from_camera[:, :3], pair[0].other_from_camera[:, 3]
    if translation.norm() < MIN_BASELINE:
        return points0.new_zeros(len(points0))
    essential = torch.linalg.cross(translation.expand(3, 3), rotation.T).T
    return compute_symmetric_epipolar_distance(essential, pair[0].compute_rays(points0), pair[1].compute_rays(points1))
