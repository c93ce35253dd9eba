import numpy as np
import torch

from tests.helpers import make_texture
from wamcli.evaluation.inspection import record_activations, split_by_window_offset
from wamcli.network.anchor_attention import AnchorCrossAttention
from wamcli.network.architecture import PUBLISHED_ARCHITECTURE


@torch.no_grad()
def test_split_by_window_offset_tiles_the_grid():
    layer = AnchorCrossAttention(8, PUBLISHED_ARCHITECTURE.apply_ablations(["fixed-assignments"]))
    maps = split_by_window_offset(layer.pool_anchors(torch.randn(1, 16, 12, 8), None).assignment, 16, 12)[
        :, :, ::4, ::4
    ]
    anchor_indices = np.where(np.isnan(maps[:, 0]), -1, maps.argmax(1))
    assert anchor_indices[0].tolist() == [[0, 1, -1], [2, 3, -1], [0, 1, -1], [2, 3, -1]]
    assert anchor_indices[3].tolist() == [[-1, -1, -1], [-1, 0, 1], [-1, 2, 3], [-1, -1, -1]]


def test_receptive_fields_peak_at_query_point(matcher):
    images = matcher.prepare_image(make_texture(0, 640, 160)), matcher.prepare_image(make_texture(1, 640, 160))
    activations, _ = record_activations(matcher, images, np.array([480.0, 40]))
    for field in activations.receptive_fields:
        row, column = np.unravel_index(field.argmax(), field.shape)
        assert abs(np.array([column / field.shape[1], row / field.shape[0]]) - [0.75, 0.25]).max() < 0.08
    assert len(activations.receptive_fields) == 2
    assert np.allclose(np.nansum(activations.assignments[0], 1)[:, 8, 8], 1)
