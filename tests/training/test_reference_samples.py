from dataclasses import replace

import torch

from wamcli.network.fine import compute_token_offsets
from wamcli.training.reference_samples import (
    compute_coarse_positives,
    compute_epipolar_errors,
    compute_fine_positives,
    unravel_cells,
    warp_points,
)


def test_ground_truth_agrees_with_the_cameras(megadepth_pairs):
    view0, view1 = pair = megadepth_pairs[0]
    cells0, cells1 = unravel_cells(compute_coarse_positives(pair), 12).unbind(1)
    is_unpadded = view0.mask[cells0[:, 1], cells0[:, 0]] & view1.mask[cells1[:, 1], cells1[:, 0]]
    cells0, cells1 = cells0[is_unpadded], cells1[is_unpadded]
    points0 = 8 * cells0 * view0.scale
    warped_points, is_valid = warp_points(view0, view1, points0)
    assert is_valid.sum() > 50
    assert (warped_points / view1.scale - 8 * cells1)[is_valid].abs().max() < 8
    assert compute_epipolar_errors(pair, points0, warped_points)[is_valid].max() < 1e-8
    assert compute_epipolar_errors(pair, points0, warped_points + 3)[is_valid].min() > 1e-5

    windows, tokens0, tokens1 = compute_fine_positives(pair, (cells0, cells1)).nonzero().T
    warped_points, _ = warp_points(
        view0, view1, (8 * cells0[windows] + 2 * compute_token_offsets(tokens0)) * view0.scale
    )
    assert len(windows) > 5 * len(cells0)
    residuals = warped_points / view1.scale - 8 * cells1[windows] - 2 * compute_token_offsets(tokens1)
    assert residuals.abs().amax(1).quantile(0.95) <= 1


def test_epipolar_errors_are_zero_without_a_baseline(megadepth_pairs):
    view, points = replace(megadepth_pairs[0][0], other_from_camera=torch.eye(3, 4)), torch.ones(2, 2)
    assert compute_epipolar_errors((view, view), points, points + 1).tolist() == [0, 0]
