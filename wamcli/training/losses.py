"""The coarse and fine losses of staged training. Each returns a tensor of two values: the loss and an accuracy."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from wamcli.network.fine import WINDOW_TOKEN_COUNT, compute_token_offsets, extract_windows
from wamcli.network.model import WovenAnchorMatcher
from wamcli.training.batches import UNKNOWN_OFFSET, CoarseTargets, FineTargets

MAX_EPIPOLAR_DISTANCE_CELLS = 1.5


def _compute_log_probabilities(source: Tensor, cells: Tensor, target: Tensor, dustbin_score: Tensor) -> Tensor:
    """Return (pairs, sampled cells, target cells + 1). The last column is the dustbin."""
    scores = source.gather(1, cells[..., None].expand(-1, -1, source.shape[-1])) @ target.mT
    return torch.cat([scores.float(), dustbin_score.expand(*cells.shape, 1)], 2).log_softmax(2)


def _compute_epipolar_loss(source: Tensor, target: Tensor, dustbin_score: Tensor, targets: CoarseTargets) -> Tensor:
    """A cell of unknown depth may match any cell on its epipolar line, or the dustbin."""
    coordinates = torch.arange(math.isqrt(target.shape[1]), device=target.device)
    normal_x, normal_y, offset = targets.epipolar_lines[..., None, None].unbind(2)
    distances = (normal_x * coordinates + (normal_y * coordinates[:, None] + offset)).abs().flatten(2)
    is_allowed = functional.pad(distances < MAX_EPIPOLAR_DISTANCE_CELLS, (0, 1), value=True)
    log_probabilities = _compute_log_probabilities(source, targets.epipolar_cells, target, dustbin_score)
    allowed_probability = (log_probabilities.clamp(min=-30).exp() * is_allowed).sum(2)
    return -(allowed_probability.log() * targets.epipolar_weights).sum()


def compute_coarse_loss(source: Tensor, target: Tensor, dustbin_score: Tensor, targets: CoarseTargets) -> Tensor:
    """Return the cross-entropy over the target cells and the dustbin, and the top-1 accuracy of the matched cells.

    `source` and `target` are the descriptors (pairs, cells, channels) of two square images.
    """
    log_probabilities = _compute_log_probabilities(source, targets.cells, target, dustbin_score)
    labels = functional.pad(targets.target_cells, (0, 1), value=target.shape[1])
    label_log_probabilities = log_probabilities.gather(2, labels)
    with torch.no_grad():
        is_matched = targets.weights[..., :4].sum(2) > 0
        is_correct = is_matched & (label_log_probabilities[..., :4].amax(2) >= log_probabilities[..., :-1].amax(2))
        accuracy = (is_correct.sum(1) / is_matched.sum(1)).nanmean()
    epipolar_loss = _compute_epipolar_loss(source, target, dustbin_score, targets)
    loss = epipolar_loss - (label_log_probabilities * targets.weights).sum()
    return torch.stack([loss / len(source), accuracy])


def compute_fine_loss(
    network: WovenAnchorMatcher, features0: Tensor, features1: Tensor, targets: FineTargets
) -> Tensor:
    """Return the token classification plus subpixel regression loss, and the fraction of errors below one pixel.

    `features0` and `features1` are the fine feature maps, at half resolution.
    """
    windows0 = extract_windows(features0, targets.pair_indices, targets.cells0)
    windows1 = extract_windows(features1, targets.pair_indices, targets.cells1)
    tokens = network.fine_enc(windows0, windows1)
    log_probability = network.fine_matching.compute_log_probability(tokens)
    token_offsets = 2.0 * compute_token_offsets(torch.arange(WINDOW_TOKEN_COUNT, device=tokens.device))
    distances = (targets.target_offsets[:, :, None] - token_offsets).norm(dim=-1)
    soft_labels = torch.exp(-2 * distances.square()) * (distances < 1.5)
    classification_loss = -(soft_labels * log_probability).sum() / (soft_labels.sum() + 1)

    best_indices = log_probability.flatten(1).argmax(1)
    window_indices = torch.arange(len(best_indices), device=best_indices.device)
    token0, token1 = best_indices // WINDOW_TOKEN_COUNT, best_indices % WINDOW_TOKEN_COUNT
    shift0, shift1 = network.fine_matching.compute_shifts(tokens, token0, token1)
    # The crops have a similar scale and rotation, so a subpixel shift is nearly equal in both.
    errors = (targets.target_offsets[window_indices, token0] + shift0 - token_offsets[token0] - shift1).norm(dim=-1)
    is_in_range = distances[window_indices, token0, token1] < 3
    regression_losses = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.2)
    loss = 0.5 * classification_loss + (regression_losses * is_in_range).sum() / (is_in_range.sum() + 1)
    labeled_count = (targets.target_offsets[:, WINDOW_TOKEN_COUNT // 2, 0] < UNKNOWN_OFFSET).sum()
    return torch.stack([loss, (errors < 1).sum() / labeled_count.clamp(min=1)])
