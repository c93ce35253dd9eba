"""The network against the reference's outputs, stage by stage."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import DEVICES, PARITY_DIRECTORY
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.reference import resize_for_reference
from wamcli.network.checkpoint import load_weights
from wamcli.network.fine import extract_windows


def load_case_image(case, side):
    pixels = np.array(Image.open(PARITY_DIRECTORY / f"case_{case}_{side}.png").convert("RGB"))
    return resize_for_reference(pixels, 288) if case == "b" else pixels


def assert_features_close(actual, expected, channel_step, pixel_step=1):
    subsampled = actual[0].permute(2, 0, 1)[::channel_step, ::pixel_step, ::pixel_step].cpu().numpy()
    # The context module skips padded cells that cannot affect a valid cell.
    np.testing.assert_allclose(
        subsampled, expected[:, : subsampled.shape[1], : subsampled.shape[2]], atol=1e-3, rtol=1e-3
    )


def test_resize_matches_reference():
    for side in (0, 1):
        expected = np.array(Image.open(PARITY_DIRECTORY / f"case_b_{side}_resized.png").convert("RGB"))
        assert np.array_equal(load_case_image("b", side), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", "ab")
@torch.inference_mode()
def test_network_stages_match_reference(checkpoint, case, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = np.load(PARITY_DIRECTORY / f"case_{case}.npz")
    engine = InferenceEngine(*load_weights(checkpoint), torch.device(device))
    network, outputs = engine.network, defaultdict(list)
    for layer_index, layer in enumerate(network.wam.layers):
        layer.register_forward_hook(
            lambda _module, _inputs, output, index=layer_index: outputs[index].extend(
                output if index % 3 == 1 else [output]
            )
        )

    images = [load_case_image(case, side) for side in (0, 1)]
    encodings = [
        engine.encode(image, np.ones(np.array(image.shape[:2]) // 8, bool), 288 * (case == "b")) for image in images
    ]
    coarse = engine.match(*encodings, "none", use_context=True, use_reference_thresholds=True)
    fine_features = [network.compute_fine_features(side.features) for side in coarse.encodings]
    for side in (0, 1):
        assert_features_close(network.backbone.lin_4(encodings[side].features.quarter), expected[f"enc4_{side}"], 21, 3)
        assert_features_close(encodings[side].features.cells, expected[f"enc8_{side}"], 37)
        for layer_index in range(6):
            assert_features_close(outputs[layer_index][side], expected[f"layer{layer_index}_{side}"], 37)
        assert_features_close(coarse.encodings[side].features.cells, expected[f"layer5_{side}"], 37)
        assert_features_close(fine_features[side], expected[f"fine_{side}"], 9, 5)

    cells = [(points // 8).astype(int) for points in (coarse.cell_matches.points0, coarse.cell_matches.points1)]
    flat_indices = [
        side_cells @ [1, side.features.cells.shape[2]] for side_cells, side in zip(cells, encodings, strict=True)
    ]
    assert np.array_equal(np.stack(flat_indices, 1), expected["coarse_ij"])
    np.testing.assert_allclose(coarse.cell_matches.confidence, expected["coarse_conf"], atol=1e-3)

    batch_indices = torch.zeros(len(flat_indices[0]), dtype=torch.long, device=device)
    mixed_tokens = network.fine_enc(
        *(
            extract_windows(fine_features[side], batch_indices, torch.tensor(cells[side], device=device))
            for side in (0, 1)
        )
    )
    np.testing.assert_allclose(mixed_tokens[::16, :, ::9].cpu(), expected["mixer"], atol=1e-3, rtol=1e-3)
    probability = network.fine_matching.compute_log_probability(mixed_tokens).exp()
    np.testing.assert_allclose(probability[::64].cpu(), expected["fine_prob"], atol=1e-3)

    fine = engine.refine(coarse.encodings, coarse.cell_matches, 0.1)
    np.testing.assert_allclose(fine.points0 * expected["scale0"], expected["kpts0"], atol=0.01)
    np.testing.assert_allclose(fine.points1 * expected["scale1"], expected["kpts1"], atol=0.01)
    np.testing.assert_allclose(fine.confidence, expected["confidence"], atol=1e-3)

    # If no match passes, the result is empty; the reference would return a placeholder match.
    assert len(engine.refine(coarse.encodings, coarse.cell_matches, 1.0)) == 0
    assert len(engine.refine(coarse.encodings, coarse.cell_matches[np.zeros(0, int)], 0.1)) == 0


def test_match_command_reproduces_reference_case_b(wam, checkpoint, tmp_path):
    images = PARITY_DIRECTORY / "case_b_0.png", PARITY_DIRECTORY / "case_b_1.png"
    arguments = "--preset", "paper", "--size", 288, "--weights", checkpoint, "--device", "cpu"
    assert wam("match", *images, *arguments, "-o", tmp_path / "m.npz").code in (0, 1)
    actual, expected = np.load(tmp_path / "m.npz"), np.load(PARITY_DIRECTORY / "case_b.npz")
    np.testing.assert_allclose(actual["keypoints0"], expected["kpts0"], atol=0.01)
    np.testing.assert_allclose(actual["keypoints1"], expected["kpts1"], atol=0.01)
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-3)
