"""The sparse evaluation of the feature pyramid, compared with the dense one."""

import torch

from wamcli.network.feature_pyramid import MAX_SPARSE_CELL_RATIO, FeaturePyramid
from wamcli.network.fine import extract_windows


@torch.no_grad()
def test_sparse_windows_match_dense_windows_including_corners():
    torch.manual_seed(0)
    pyramid, maps = FeaturePyramid(), (torch.randn(2, 10, 14, 128), torch.randn(2, 5, 7, 256))
    batch_indices, cells = torch.tensor([0, 1, 0, 1, 1]), torch.tensor([[0, 0], [6, 0], [0, 4], [6, 4], [3, 2]])
    assert len(cells) < MAX_SPARSE_CELL_RATIO * 2 * 5 * 7
    torch.testing.assert_close(
        pyramid.compute_windows(*maps, batch_indices, cells), extract_windows(pyramid(*maps), batch_indices, cells)
    )
