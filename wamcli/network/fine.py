"""The fine stage: 5x5 windows at half resolution, an MLP-Mixer over window pairs, and the subpixel head."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from wamcli.network.layers import Linear

WINDOW_SIZE = 5  # side length in half-resolution pixels
FINE_CHANNELS = 64
WINDOW_TOKEN_COUNT = WINDOW_SIZE * WINDOW_SIZE


def compute_token_offsets(tokens: Tensor, window_size: int = WINDOW_SIZE) -> Tensor:
    """Return the (..., 2) offsets of the token indices from the window center, as (x, y) in half-resolution pixels."""
    return torch.stack([tokens % window_size, tokens // window_size], -1) - window_size // 2


def crop_windows(
    fine_features: Tensor, batch_indices: Tensor, cells: Tensor, window_size: int
) -> tuple[Tensor, Tensor]:
    """Return zero-padded (n, window_size, window_size, channel) crops, and a mask of their pixels inside the map."""
    _, height, width, channels = fine_features.shape
    tokens = torch.arange(window_size * window_size, device=fine_features.device)
    x, y = (4 * cells[:, None] + compute_token_offsets(tokens, window_size)).unbind(-1)
    flat_indices = (batch_indices[:, None] * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - 1)
    valid = ((x >= 0) & (y >= 0) & (x < width) & (y < height)).view(-1, window_size, window_size, 1)
    crops = fine_features.flatten(0, 2).index_select(0, flat_indices.flatten())
    return crops.view(-1, window_size, window_size, channels) * valid, valid


def extract_windows(fine_features: Tensor, batch_indices: Tensor, cells: Tensor) -> Tensor:
    """Return the (n, 25, 64) windows of the half-resolution map `fine_features`.

    The windows are centered on `cells`, (n, 2) as (column, row), of the images `batch_indices`, (n,).
    """
    return crop_windows(fine_features, batch_indices, cells, WINDOW_SIZE)[0].flatten(1, 2)


class MixerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp1 = nn.Sequential(
            Linear(2 * WINDOW_TOKEN_COUNT, 2 * WINDOW_TOKEN_COUNT),
            nn.GELU(),
            Linear(2 * WINDOW_TOKEN_COUNT, 2 * WINDOW_TOKEN_COUNT),
        )
        self.mlp2 = nn.Sequential(
            Linear(FINE_CHANNELS, FINE_CHANNELS),
            nn.LayerNorm(FINE_CHANNELS),
            nn.GELU(),
            Linear(FINE_CHANNELS, FINE_CHANNELS),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.mlp1[2](cast(Linear, self.mlp1[0]).forward_with_gelu(tokens.mT.contiguous())).mT
        return tokens + self.mlp2(tokens)


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*[MixerLayer() for _ in range(4)])

    def forward(self, windows0: Tensor, windows1: Tensor) -> Tensor:
        """Mix two (n, 25, 64) windows into (n, 50, 64) tokens, those of `windows0` first."""
        return self.layers(torch.cat([windows0, windows1], 1))


@dataclass(frozen=True)
class FineMatches:
    """One row per coarse match. Shifts are (n, 2): (x, y) in input pixels from the cell at (8 * column, 8 * row)."""

    shift0: Tensor
    shift1: Tensor
    confidence: Tensor


class _SubpixelRefiner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.subpixel_mlp = nn.Sequential(
            Linear(2 * FINE_CHANNELS, 128, bias=False), nn.ReLU(), Linear(128, 4, bias=False)
        )

    def forward(self, features0: Tensor, features1: Tensor) -> Tensor:
        return 0.5 * torch.tanh(self.subpixel_mlp(torch.cat([features0, features1], -1)).float())


class FineMatching(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_proj = Linear(FINE_CHANNELS, FINE_CHANNELS, bias=False)
        self.refiner = _SubpixelRefiner()

    def compute_log_probability(self, mixed_tokens: Tensor) -> Tensor:
        """Return the (n, 25, 25) log dual-softmax probabilities of the token pairs."""
        projected0, projected1 = self.in_proj(mixed_tokens).chunk(2, 1)
        scores = (projected0 @ projected1.mT).float() / (FINE_CHANNELS * 0.1)
        return scores.log_softmax(1) + scores.log_softmax(2)

    def compute_shifts(self, mixed_tokens: Tensor, token0: Tensor, token1: Tensor) -> tuple[Tensor, Tensor]:
        """Return the shifts of `FineMatches` for the token indices `token0` and `token1`, both (n,)."""
        match_indices = torch.arange(len(mixed_tokens), device=mixed_tokens.device)
        offset0, offset1 = self.refiner(
            mixed_tokens[match_indices, token0], mixed_tokens[match_indices, WINDOW_TOKEN_COUNT + token1]
        ).chunk(2, -1)
        return 2 * (compute_token_offsets(token0) + offset0), 2 * (compute_token_offsets(token1) + offset1)

    def forward(self, mixed_tokens: Tensor) -> FineMatches:
        max_log_probability, index = self.compute_log_probability(mixed_tokens).flatten(1).max(1)
        return FineMatches(
            *self.compute_shifts(mixed_tokens, index // WINDOW_TOKEN_COUNT, index % WINDOW_TOKEN_COUNT),
            max_log_probability.exp(),
        )
