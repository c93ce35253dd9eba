"""The complete network, exposed as stages so that a caller can stop after any of them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from wamcli.network.architecture import PUBLISHED_ARCHITECTURE, Architecture
from wamcli.network.backbone import Encoder
from wamcli.network.context import ContextModule
from wamcli.network.feature_pyramid import FeaturePyramid
from wamcli.network.fine import FineMatches, FineMatching, Mixer
from wamcli.network.layers import Linear
from wamcli.network.position_encoding import PositionEncoder

CELL_SIZE = 8  # input pixels
COARSE_CHANNELS = 256
MIN_INPUT_SIDE = 40  # input pixels
_WINDOW_BATCH_SIZE = 512


@dataclass(frozen=True)
class Features:
    """The feature maps of a batch of images with one padded size. A cell is at pixel (8 * column, 8 * row)."""

    quarter: Tensor  # (batch, height / 4, width / 4, 80)
    cells: Tensor  # (batch, height / 8, width / 8, 256)
    mask: Tensor | None  # (batch, height / 8, width / 8), true on the top-left rectangle of valid (unpadded) cells


@cache
def _get_color_statistics(device: torch.device) -> Tensor:
    """Return the ImageNet mean and standard deviation. Cached, because a CUDA graph cannot copy from the host."""
    return torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)


def normalize_image(pixels: Tensor) -> Tensor:
    """Convert (..., 3) RGB values in 0..255 to the network's input."""
    mean, std = _get_color_statistics(pixels.device)
    return (pixels / 255 - mean) / std


def pad_to_square(image: Tensor, min_side: int = 0) -> tuple[Tensor, Tensor]:
    """Zero-pad a normalized (height, width, 3) image at the bottom and right, to a side of at least `min_side` pixels.

    Returns the padded image and the (row, column) mask of its valid cells.
    """
    height, width = image.shape[:2]
    side = max(height, width, min_side)
    mask = torch.zeros(side // CELL_SIZE, side // CELL_SIZE, dtype=torch.bool, device=image.device)
    mask[: height // CELL_SIZE, : width // CELL_SIZE] = True
    return nn.functional.pad(image, (0, 0, 0, side - width, 0, side - height)), mask


def _merge_crop(features: Features, cells: Tensor, crop: Tensor) -> Features:
    """Return `features` with a new 1/8 map: `cells` with its top-left corner replaced by `crop`."""
    if crop.shape == cells.shape:
        return Features(features.quarter, crop, features.mask)
    merged_cells = cells.clone()
    merged_cells[:, : crop.shape[1], : crop.shape[2]] = crop
    return Features(features.quarter, merged_cells, features.mask)


class _CoarseProjection(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_proj = Linear(COARSE_CHANNELS, COARSE_CHANNELS)


class WovenAnchorMatcher(nn.Module):
    def __init__(self, architecture: Architecture = PUBLISHED_ARCHITECTURE) -> None:
        super().__init__()
        self.architecture = architecture
        self.backbone = Encoder()
        self.kenc = PositionEncoder()
        self.wam = ContextModule(COARSE_CHANNELS, architecture)
        self.coarse_matching = _CoarseProjection()
        self.inter_fpn = FeaturePyramid()
        self.fine_enc = Mixer()
        self.fine_matching = FineMatching()

    def encode(self, images: Tensor, mask: Tensor | None = None) -> Features:
        """Run the backbone on normalized, zero-padded `images` (batch, height, width, 3), sides multiples of 8."""
        quarter, cells = self.backbone(images)
        return Features(quarter, cells, mask)

    def _prepare_context_input(self, features: Features) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the cells plus their position encoding, the crop of them that the context needs, and its mask."""
        _, row_count, column_count, _ = features.cells.shape
        if features.mask is None:
            # The size is created on the device, because a CUDA graph cannot copy from the host.
            counts = [features.cells.new_full((1,), count, dtype=torch.long) for count in (column_count, row_count)]
            cells = features.cells + self.kenc(row_count, column_count, torch.stack(counts, 1))
            return cells, cells, None
        valid_size = torch.stack([features.mask[:, 0].sum(1), features.mask[:, :, 0].sum(1)], 1)
        # Beyond one block of padding, every attention window is empty.
        block_size = self.architecture.window_size // 2
        crop_width, crop_height = ((valid_size.amax(0) + 2 * block_size - 1) // block_size * block_size).tolist()
        cells = features.cells + self.kenc(row_count, column_count, valid_size)
        return cells, cells[:, :crop_height, :crop_width], features.mask[:, :crop_height, :crop_width]

    def apply_context(self, features0: Features, features1: Features) -> tuple[Features, Features]:
        """Add the position encoding and run the context module on the 1/8 maps of an image pair."""
        cells0, crop0, mask0 = self._prepare_context_input(features0)
        cells1, crop1, mask1 = self._prepare_context_input(features1)
        crop0, crop1 = self.wam(crop0, crop1, mask0, mask1)
        return _merge_crop(features0, cells0, crop0), _merge_crop(features1, cells1, crop1)

    def compute_descriptors(self, cells: Tensor, cosine_scale: float | Tensor | None) -> Tensor:
        """Project `cells` (..., 256) to float32 descriptors whose dot products are the coarse scores.

        The scores are cosine similarities times `cosine_scale`, or the paper's scaled dot products if it is None.
        """
        projected = self.coarse_matching.in_proj(cells).float()
        if cosine_scale is None:
            return projected / (COARSE_CHANNELS * 0.1) ** 0.5
        return projected * (cosine_scale**0.5 * torch.rsqrt((projected * projected).sum(-1, keepdim=True) + 1e-12))

    def compute_fine_features(self, features: Features) -> Tensor:
        """Return the (batch, height / 2, width / 2, 64) map of the fine stage."""
        return self.inter_fpn(self.backbone.lin_4(features.quarter), features.cells)

    def _compute_window_batches(self, features: Features, batch_indices: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
        quarter = self.backbone.lin_4(features.quarter)
        return self.inter_fpn.compute_windows(quarter, features.cells, batch_indices, cells).split(_WINDOW_BATCH_SIZE)

    def refine(
        self, features0: Features, features1: Features, batch_indices: Tensor, cells0: Tensor, cells1: Tensor
    ) -> FineMatches:
        """Run the fine stage on n coarse matches.

        `batch_indices` is (n,), the image pair of each match. `cells0` and `cells1` are (n, 2), as (column, row).
        """
        if not len(batch_indices):
            empty_shifts = torch.zeros(0, 2, device=batch_indices.device)
            return FineMatches(empty_shifts, empty_shifts, empty_shifts[:, 0])
        batches0 = self._compute_window_batches(features0, batch_indices, cells0)
        batches1 = self._compute_window_batches(features1, batch_indices, cells1)
        results = [self.fine_matching(self.fine_enc(*windows)) for windows in zip(batches0, batches1, strict=True)]
        return FineMatches(
            torch.cat([result.shift0 for result in results]),
            torch.cat([result.shift1 for result in results]),
            torch.cat([result.confidence for result in results]),
        )
