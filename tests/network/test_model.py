"""Batched execution of the network."""

import numpy as np
import torch

from tests.helpers import make_texture
from wamcli.network.checkpoint import load_weights


@torch.inference_mode()
def test_batch_with_different_masks_equals_individual_pairs(checkpoint):
    network, _ = load_weights(checkpoint)
    images = [
        torch.tensor(np.stack([make_texture(seed, *size), make_texture(seed + 1, *size)])) / 64 - 2
        for seed, size in ((0, (104, 88)), (2, (72, 96)))
    ]
    masks = [torch.zeros(2, 11, 13, dtype=torch.bool), torch.ones(2, 12, 9, dtype=torch.bool)]
    masks[0][0, :5, :], masks[0][1, :, :6] = True, True

    def run_network(items):
        encodings = network.apply_context(*(network.encode(images[side][items], masks[side][items]) for side in (0, 1)))
        cells = torch.tensor([[3, 2]] * len(encodings[0].cells))
        return (
            encodings[0].cells,
            encodings[1].cells,
            network.refine(*encodings, torch.arange(len(cells)), cells, cells).shift1,
        )

    for batched, single0, single1 in zip(
        run_network(slice(0, 2)), run_network(slice(0, 1)), run_network(slice(1, 2)), strict=True
    ):
        torch.testing.assert_close(batched, torch.cat([single0, single1]), atol=1e-3, rtol=1e-3)
