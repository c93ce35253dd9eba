"""The tiled similarity kernels, compared with the full score matrix."""

import pytest
import torch

from tests.helpers import DEVICES
from wamcli.kernels.similarity import compute_selected_scores, find_nearest_neighbors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("row_count", [0, 1, 50])
def test_selected_scores_match_full_score_matrix(row_count, device):
    descriptors0, descriptors1 = torch.randn(row_count + 30, 256, generator=torch.manual_seed(0)).split([row_count, 30])
    selected_indices = torch.randint(30, (row_count, 9))
    actual = compute_selected_scores(descriptors0.to(device), descriptors1.to(device), selected_indices.numpy())
    torch.testing.assert_close(
        torch.from_numpy(actual), (descriptors0 @ descriptors1.T).gather(1, selected_indices), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("descriptor_counts", [(1, 1), (3, 700), (1500, 2900)])
def test_nearest_neighbors_match_full_score_matrix(descriptor_counts, device):
    torch.manual_seed(0)
    # Small integers produce many exact ties, which must resolve to the lowest index.
    descriptors0, descriptors1 = (
        torch.randint(-2, 3, (count, 16), device=device).float() for count in descriptor_counts
    )
    scores = descriptors0 @ descriptors1.T
    for neighbors, matrix in zip(find_nearest_neighbors(descriptors0, descriptors1), (scores, scores.T), strict=True):
        assert torch.equal(neighbors.index, matrix.argmax(1))
        torch.testing.assert_close(neighbors.probability, matrix.softmax(1).amax(1), atol=1e-5, rtol=1e-4)
