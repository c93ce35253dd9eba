"""The preconditions of CUDA graph capture, and the complete fast path if a GPU is available."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.helpers import DEVICES, compute_residuals, make_texture
from wamcli import Matcher
from wamcli.kernels.cuda_graphs import WARMUP_CALL_COUNT
from wamcli.network.model import WovenAnchorMatcher


@torch.no_grad()
def test_captured_stages_do_not_read_tensor_values(monkeypatch):
    """Meta tensors have no values, so a device-to-host read, which a CUDA graph cannot replay, raises an error."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
    network = WovenAnchorMatcher().to("meta")
    features = network.encode(torch.empty(2, 40, 48, 3, device="meta"))
    assert network.apply_context(features, features)[0].cells.shape == (2, 5, 6, 256)


@pytest.mark.parametrize("device", DEVICES)
def test_fast_path_matches_accurately_from_multiple_threads(device, monkeypatch):
    monkeypatch.setenv("WAM_CUDA_FAST", "1")
    matcher, images = (
        Matcher(size=256, device=device),
        [make_texture(seed) for seed in range(2 * WARMUP_CALL_COUNT + 2)],
    )
    if device == "cpu":
        matcher.engine.run_in_batches()
    with ThreadPoolExecutor(4) as pool:
        for matches in pool.map(lambda image: matcher.match(image[:, 11:], image[:, :-11]), images):
            errors = compute_residuals(matches, np.array([[1, 0, 11], [0, 1, 0], [0, 0, 1]]))
            assert len(errors) > 300 and np.median(abs(errors)) < 0.05
