"""AnchorCrossAttention: overlapping 8x8 windows are pooled into 4 anchors per window, which attend to the other image.

A window consists of 2x2 blocks of 4x4 cells. All computation is done per block, so that no cell is copied into its
four windows. A `quadrant` axis holds one value for each of the four windows that contain a block.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from wamcli.network.architecture import Architecture
from wamcli.network.layers import Linear, RMSNorm, apply_mask

HEAD_COUNT = 4
QUADRANTS = ((0, 0), (0, 1), (1, 0), (1, 1))  # (row, column) of a block within a window
GEOMETRY_CHANNELS = 16
MIN_CELL_COUNT = 64e-6  # Lower bound of the divisor in a mean, for empty windows and anchors.


def _split_blocks(x: Tensor, block_size: int) -> Tensor:
    """Reshape a map to (batch, block row, block column, cell, channel), zero-padded to complete windows."""
    bottom_padding, right_padding = (max(-length % block_size, 2 * block_size - length) for length in x.shape[1:3])
    x = functional.pad(x, (0, 0, 0, right_padding, 0, bottom_padding))
    return x.unflatten(2, (-1, block_size)).unflatten(1, (-1, block_size)).transpose(2, 3).flatten(3, 4)


def merge_blocks(blocks: Tensor, row_count: int, column_count: int) -> Tensor:
    """Reshape (batch, block row, block column, cell, channel) to (batch, row_count, column_count, channel)."""
    cells = blocks.unflatten(3, (math.isqrt(blocks.shape[3]), -1))
    return cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, :row_count, :column_count]


def _scatter_to_blocks(windows: Tensor) -> Tensor:
    """Copy (batch, window row, window column, ...) to (batch, block row, block column, quadrant, ...).

    Quadrants of border blocks that belong to no window are zero.
    """
    trailing_padding = (0, 0) * (windows.dim() - 3)
    return torch.stack([functional.pad(windows, (*trailing_padding, j, 1 - j, i, 1 - i)) for i, j in QUADRANTS], 3)


def _sum_quadrants(blocks: Tensor) -> Tensor:
    """Sum the matching quadrant of the four blocks of each window: the transpose of `_scatter_to_blocks`."""
    top_left, top_right, bottom_left, bottom_right = blocks.unbind(3)
    return top_left[:, :-1, :-1] + top_right[:, :-1, 1:] + bottom_left[:, 1:, :-1] + bottom_right[:, 1:, 1:]


def _sum_blocks(blocks: Tensor) -> Tensor:
    """Sum (batch, block row, block column, ...) over the four blocks of each window."""
    row_sums = blocks[:, :-1] + blocks[:, 1:]
    return row_sums[:, :, :-1] + row_sums[:, :, 1:]


@dataclass(frozen=True)
class Anchors:
    tokens: Tensor  # (batch, window row, window column, anchor, channel)
    window_mask: Tensor | None  # (batch, window row, window column), true if it has a valid cell; None if all do
    assignment: Tensor  # (batch, block row, block column, quadrant, anchor, cell)


class GeometryEncoder(nn.Module):
    pos: Tensor

    def __init__(self, window_size: int) -> None:
        super().__init__()
        coordinates = torch.linspace(-1, 1, window_size)
        self.register_buffer("pos", torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"), -1))
        self.proj = Linear(6, GEOMETRY_CHANNELS)

    def forward(self, assignment: Tensor) -> Tensor:
        """Embed the centroid, covariance and log mass of each anchor within its window."""
        x, y = _split_blocks(self.pos[None], len(self.pos) // 2).flatten(0, 2).unbind(-1)
        monomials = torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y], -1)
        sums = _sum_quadrants(torch.einsum("...qkp,qpm->...qkm", assignment, monomials))
        mass = sums[..., 0] + 1e-6
        mass_ratio, x, y, xx, yy, xy = (sums / mass[..., None]).unbind(-1)
        centering = 2 - mass_ratio
        moments = [x, y, xx - centering * x * x, yy - centering * y * y, xy - centering * x * y, mass.log()]
        return self.proj(torch.stack(moments, -1))


class BidirectionalAttention(nn.Module):
    """Multi-head cross-attention between the anchors of two images, separately for each anchor index."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = RMSNorm(channels)
        self.qkv_proj = Linear(channels, 3 * channels, bias=False)
        self.o_proj = Linear(channels, channels, bias=False)

    def _project_qkv(self, anchors: Anchors) -> tuple[Tensor, ...]:
        """Return queries, keys and values of shape (batch, anchor * head, window, channel)."""
        qkv = self.qkv_proj(self.norm(anchors.tokens.flatten(1, 2))).unflatten(-1, (3, HEAD_COUNT, -1))
        return qkv.permute(3, 0, 2, 4, 1, 5).flatten(2, 3).unbind(0)

    def _compute_messages(self, target: Anchors, source: Anchors, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key_mask = None if source.window_mask is None else source.window_mask.flatten(1)[:, None, None]
        heads = functional.scaled_dot_product_attention(query, key, value, attn_mask=key_mask)
        messages = self.o_proj(heads.transpose(1, 2).reshape(target.tokens.shape))
        return messages if target.window_mask is None else messages * target.window_mask[..., None, None]

    def forward(self, anchors0: Anchors, anchors1: Anchors) -> tuple[Tensor, Tensor]:
        (query0, key0, value0), (query1, key1, value1) = self._project_qkv(anchors0), self._project_qkv(anchors1)
        return (
            self._compute_messages(anchors0, anchors1, query0, key1, value1),
            self._compute_messages(anchors1, anchors0, query1, key0, value0),
        )


class AnchorCrossAttention(nn.Module):
    def __init__(self, channels: int, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        if not architecture.fixed_assignments:
            self.cluster_temp = nn.Parameter(torch.tensor(16.0))
            self.cluster_conv = Linear(channels, architecture.anchor_count, bias=False, kernel_dims=2)
        if not architecture.equal_overlap:
            self.overlap_weight_scale = nn.Parameter(torch.tensor(2.0))
            self.overlap_weight_bias = nn.Parameter(torch.tensor(-1.0))
        if architecture.geometry_encoding:
            self.geo_encoder = GeometryEncoder(architecture.window_size)
        self.anchor_proj = Linear(2 * channels + GEOMETRY_CHANNELS * architecture.geometry_encoding, channels)
        self.cross_attn = BidirectionalAttention(channels)
        self.delta_proj = Linear(channels, channels)

    def _assign_cells(self, cells: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
        """Return the soft assignment of `cells` to anchors, given the per-window `mean` and `inverse_std`."""
        if self.architecture.fixed_assignments:
            return torch.eye(len(QUADRANTS), device=cells.device)[..., None]
        # Standardization is linear, so it is folded into a per-window copy of the assignment filters.
        filters = inverse_std * (self.cluster_conv.weight.flatten(1) / functional.softplus(self.cluster_temp))
        logits = (_scatter_to_blocks(filters).flatten(3, 4) @ cells.mT).unflatten(3, (len(QUADRANTS), -1))
        return (logits - _scatter_to_blocks((filters * mean).sum(-1, keepdim=True))).softmax(-2)

    def pool_anchors(self, x: Tensor, mask: Tensor | None) -> Anchors:
        """Pool the map `x` into anchors. `mask` is (batch, row, column), true on valid cells."""
        # The variance is a difference of large sums, which cancels catastrophically in half precision.
        with torch.autocast(x.device.type, enabled=False):
            block_size = self.architecture.window_size // 2
            cells = _split_blocks(apply_mask(x, mask), block_size).float()
            valid = _split_blocks(apply_mask(cells.new_ones(*x.shape[:3], 1), mask), block_size)
            cell_count = _sum_blocks(valid.sum(3))
            mean = _sum_blocks(cells.sum(3)) / cell_count.clamp(min=MIN_CELL_COUNT)
            variance = _sum_blocks((cells * cells).sum(3)) / cell_count.clamp(min=MIN_CELL_COUNT) - mean * mean
            mean, inverse_std = mean[..., None, :], torch.rsqrt(variance.clamp(min=0) + 1e-5)[..., None, :]
            assignment = self._assign_cells(cells, mean, inverse_std) * valid.mT[..., None, :]

            mass = _sum_quadrants(assignment.sum(-1, keepdim=True))
            sums = _sum_quadrants((assignment.flatten(3, 4) @ cells).unflatten(3, (len(QUADRANTS), -1)))
            divisor = mass.clamp(min=MIN_CELL_COUNT)
            pooled = sums / divisor
            geometry = [self.geo_encoder(assignment)] if self.architecture.geometry_encoding else []
            descriptors = torch.cat([pooled, (pooled - mass / divisor * mean) * inverse_std, *geometry], -1)
        return Anchors(self.anchor_proj(descriptors), None if mask is None else cell_count[..., 0] > 0, assignment)

    def _update_cells(self, x: Tensor, anchors: Anchors, messages: Tensor) -> Tensor:
        """Add the anchor updates to the cells of `x`, weighted by assignment and blended over overlapping windows."""
        assignment = anchors.assignment
        overlap_weight = _scatter_to_blocks(assignment.new_ones(*anchors.tokens.shape[:3], 1, 1))
        if not self.architecture.equal_overlap:
            entropy = -(assignment * (assignment + 1e-6).log()).sum(-2, keepdim=True)
            gate = torch.sigmoid(self.overlap_weight_scale * entropy + self.overlap_weight_bias)
            overlap_weight = overlap_weight * gate
        weights = assignment * (overlap_weight / overlap_weight.sum(3, keepdim=True).clamp(min=1e-6))
        deltas = _scatter_to_blocks(self.delta_proj(anchors.tokens + messages))
        return x + merge_blocks(weights.flatten(3, 4).mT @ deltas.flatten(3, 4), x.shape[1], x.shape[2])

    def forward(self, x0: Tensor, x1: Tensor, mask0: Tensor | None, mask1: Tensor | None) -> tuple[Tensor, Tensor]:
        anchors0, anchors1 = self.pool_anchors(x0, mask0), self.pool_anchors(x1, mask1)
        messages0, messages1 = self.cross_attn(anchors0, anchors1)
        return self._update_cells(x0, anchors0, messages0), self._update_cells(x1, anchors1, messages1)
