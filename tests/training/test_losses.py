import pytest
import torch

from wamcli.training.batches import CoarseTargets
from wamcli.training.losses import compute_coarse_loss


@pytest.mark.parametrize(("matched_cell", "expected"), [(8 * 2 + 6, 0), (8 * 6 + 2, 15), (None, 0)])
def test_coarse_loss_penalizes_only_matches_off_the_epipolar_line(matched_cell, expected):
    target, cells = torch.eye(64)[None], torch.zeros(1, 1, dtype=torch.long)
    source = torch.zeros(1, 1, 64) if matched_cell is None else 30 * target[:, matched_cell, None]
    targets = CoarseTargets(
        cells=cells,
        target_cells=cells[..., None].expand(1, 1, 4),
        weights=torch.zeros(1, 1, 5),
        epipolar_cells=cells,
        epipolar_lines=torch.tensor([[[0.0, 1, -2]]]),  # row 2
        epipolar_weights=torch.ones(1, 1),
    )
    assert compute_coarse_loss(source, target, torch.tensor(15.0), targets)[0] == pytest.approx(expected, abs=0.01)
