"""The published loss: focal terms on the coarse and fine probabilities, and an epipolar term on the subpixel shifts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from wamcli.matching.inference import InferenceEngine
from wamcli.network.fine import extract_windows
from wamcli.network.model import CELL_SIZE, Features
from wamcli.training.reference_samples import (
    MegaDepthPair,
    compute_coarse_positives,
    compute_epipolar_errors,
    compute_fine_positives,
    unravel_cells,
)


@dataclass(frozen=True, kw_only=True)
class ReferenceLossOptions:
    window_ratio: float = 0.2  # fine windows per unpadded cell
    min_ground_truth_windows: int = 200  # per batch; the other windows are at predicted matches
    max_supervised_windows: int = 500  # per batch, in the fine focal loss
    max_epipolar_error: float = 1e-4  # squared, in normalized coordinates
    subpixel_weight: float = 1e4


REFERENCE_LOSS_OPTIONS = ReferenceLossOptions()


def _compute_focal_loss(probability: Tensor) -> Tensor:
    probability = probability.clamp(1e-6, 1 - 1e-6)
    return -0.25 * (1 - probability).square() * probability.log()


def _compute_mean_or_zero(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)


def _compute_coarse_terms(
    descriptors0: Tensor, descriptors1: Tensor, mask0: Tensor, mask1: Tensor, positives: Tensor
) -> Tensor:
    scores = (descriptors0 @ descriptors1.T).masked_fill(~(mask0[:, None] & mask1), -1e9)
    rows, columns = positives.unbind(1)
    return _compute_focal_loss(scores.softmax(1)[rows, columns]) + _compute_focal_loss(scores.softmax(0)[rows, columns])


@torch.no_grad()
def _predict_matches(
    engine: InferenceEngine, batch_features: Sequence[Features], pair: MegaDepthPair, pair_index: int
) -> Tensor:
    """Return the network's coarse matches for one pair of the batch, as (n, 2) flat cell indices."""
    features0, features1 = (
        Features(features.quarter[pair_index, None], features.cells[pair_index, None], view.mask[None])
        for features, view in zip(batch_features, pair, strict=True)
    )
    return torch.from_numpy(engine.match_cells(features0, features1)).to(engine.device, torch.long)


def _concatenate_matches(matches_by_pair: Sequence[Tensor]) -> Tensor:
    """Return (n, 3): the pair index, then both flat cell indices."""
    return torch.cat([functional.pad(matches, (1, 0), value=index) for index, matches in enumerate(matches_by_pair)])


def _sample_windows(predicted: Tensor, positives: Tensor, window_count: int) -> Tensor:
    """Sample `predicted` matches, and pad them to `window_count` with ground-truth `positives`."""
    min_positive_count = REFERENCE_LOSS_OPTIONS.min_ground_truth_windows
    positive_count = max(window_count - len(predicted), min_positive_count)
    max_predicted_count = max(window_count - min_positive_count, 0)
    if len(predicted) > max_predicted_count:
        predicted = predicted[torch.randint(len(predicted), (max_predicted_count,))]
    if not len(positives):
        positives = positives.new_zeros(1, 3)
    return torch.cat([predicted, positives[torch.randint(len(positives), (positive_count,))]])


def _compute_fine_losses(
    engine: InferenceEngine, batch_features: Sequence[Features], pairs: Sequence[MegaDepthPair], windows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the fine focal loss and the subpixel loss of `windows` (n, 3), as from `_concatenate_matches`."""
    network, options = engine.network, REFERENCE_LOSS_OPTIONS
    pair_indices, cells = windows[:, 0], unravel_cells(windows[:, 1:], pairs[0][0].mask.shape[1]).unbind(1)
    tokens = network.fine_enc(
        *(extract_windows(network.compute_fine_features(batch_features[i]), pair_indices, cells[i]) for i in (0, 1))
    )
    probability, refined = network.fine_matching.compute_log_probability(tokens).exp(), network.fine_matching(tokens)

    is_positive, errors_by_pair = torch.zeros_like(probability, dtype=torch.bool), []
    for pair_index, pair in enumerate(pairs):
        in_pair = pair_indices == pair_index
        is_positive[in_pair] = compute_fine_positives(pair, (cells[0][in_pair], cells[1][in_pair]))
        is_confident = in_pair & (refined.confidence > engine.settings.fine_threshold)
        points0 = (CELL_SIZE * cells[0] + refined.shift0)[is_confident] * pair[0].scale
        points1 = (CELL_SIZE * cells[1] + refined.shift1)[is_confident] * pair[1].scale
        errors_by_pair.append(compute_epipolar_errors(pair, points0, points1))
    supervised_indices = torch.randperm(len(windows))[: options.max_supervised_windows]
    probability, is_positive = probability[supervised_indices], is_positive[supervised_indices]
    positive_loss = _compute_mean_or_zero(_compute_focal_loss(probability[is_positive]))
    negative_loss = _compute_mean_or_zero(_compute_focal_loss(1 - probability[~is_positive]))
    errors = torch.cat(errors_by_pair)
    inlier_errors = errors[errors < options.max_epipolar_error]
    mean_error = (
        inlier_errors.mean() if len(inlier_errors) and len(errors) > 1 else 1e-9 * _compute_mean_or_zero(errors)
    )
    return positive_loss + negative_loss, options.subpixel_weight * mean_error


def compute_reference_loss(engine: InferenceEngine, pairs: Sequence[MegaDepthPair]) -> tuple[Tensor, dict[str, float]]:
    """Return the loss of a batch, and its three terms by their names in the log."""
    network = engine.network
    encoded = (
        network.encode(torch.stack([view.image for view in views]), torch.stack([view.mask for view in views]))
        for views in zip(*pairs, strict=True)
    )
    batch_features = network.apply_context(*encoded)
    descriptors0, descriptors1 = (
        network.compute_descriptors(features.cells, None).flatten(1, 2) for features in batch_features
    )
    mask0, mask1 = (torch.stack([pair[index].mask.flatten() for pair in pairs]) for index in (0, 1))
    positives_by_pair = [compute_coarse_positives(pair) for pair in pairs]
    # The score matrices are recomputed in the backward pass: at 832 pixels, each takes 468 MB.
    coarse_terms = [
        checkpoint(_compute_coarse_terms, *arguments, use_reentrant=False)
        for arguments in zip(descriptors0, descriptors1, mask0, mask1, positives_by_pair, strict=True)
    ]
    positives = _concatenate_matches(positives_by_pair)
    pair_indices, indices0, indices1 = positives.unbind(1)
    is_unpadded = mask0[pair_indices, indices0] & mask1[pair_indices, indices1]
    coarse_loss = _compute_mean_or_zero(torch.cat(coarse_terms)) * _compute_mean_or_zero(is_unpadded.float())

    predicted = [_predict_matches(engine, batch_features, pair, index) for index, pair in enumerate(pairs)]
    window_count = int(REFERENCE_LOSS_OPTIONS.window_ratio * torch.minimum(mask0.sum(1), mask1.sum(1)).sum())
    windows = _sample_windows(_concatenate_matches(predicted), positives, window_count)
    fine_loss, subpixel_loss = _compute_fine_losses(engine, batch_features, pairs, windows)
    metrics = {"coarse_loss": coarse_loss.item(), "fine_loss": fine_loss.item(), "subpixel_loss": subpixel_loss.item()}
    return coarse_loss + fine_loss + subpixel_loss, metrics
