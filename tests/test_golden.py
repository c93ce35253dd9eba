"""Recorded outputs of each preset, a reconstruction and a localization, which a refactoring must not change.

After an intended change to the results, record them again: `WAM_TEST_RECORD=1 pytest tests/test_golden.py`.
"""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import wamcli
from tests.rendering import make_camera, render_view, save_model, save_room, save_view

SAMPLE_COUNT = 40
# Kernels round differently on another processor or torch release, so results are exact only on the recorded one.
ENVIRONMENT = [
    torch.__version__,
    cv2.__version__,
    torch.backends.cpu.get_cpu_capability(),
    # Virtual machines give different processors one name.
    *(torch.cpu.get_capabilities().get(key) for key in ("cpu_name", "avx512_bf16", "amx_bf16", "avx512_fp16")),
]


def load_golden(name, actual):
    """Return the recorded output, and whether it is from this environment."""
    path = Path(__file__).parent / "golden" / f"{name}.json"
    if os.environ.get("WAM_TEST_RECORD"):
        path.write_text(json.dumps({"environment": ENVIRONMENT, **actual}) + "\n")
        pytest.skip("recorded")
    expected = json.loads(path.read_text())
    return expected, expected["environment"] == ENVIRONMENT


def make_pair(name, stereo):
    left, right = (cv2.resize(image, (480, 324), interpolation=cv2.INTER_AREA) for image in stereo[:2])
    if name == "rotated":
        return left, cv2.warpAffine(right, cv2.getRotationMatrix2D((240, 162), 100, 0.7), (480, 324))
    if name == "room":
        return [render_view(make_camera(degrees, (400, 300)), (400, 300))[0] for degrees in (-18, 18)]
    return left, right


@pytest.mark.parametrize(
    ("preset", "pair_name"),
    [
        (preset, name)
        for preset in ("fast", "balanced", "best", "paper")
        for name in ("stereo", "room", "rotated")
        if (preset, name) != ("paper", "rotated")  # It has no view search.
    ],
)
def test_matches(stereo, preset, pair_name):
    matches = wamcli.Matcher(preset=preset, size=320, device="cpu").match(*make_pair(pair_name, stereo))
    inliers = np.c_[matches.keypoints0, matches.keypoints1][matches.inliers].astype(float)
    counts, samples = [len(matches), len(inliers)], inliers[:: len(inliers) // SAMPLE_COUNT].round(3)
    expected, is_exact = load_golden(f"{preset}-{pair_name}", {"counts": counts, "samples": samples.tolist()})
    distances = KDTree(inliers).query(expected["samples"])[0]
    assert counts == pytest.approx(expected["counts"], rel=0.01 if is_exact else 0.25)
    assert np.quantile(distances, 0.9) < 0.01 if is_exact else np.quantile(distances, 0.25) < 0.5


def test_reconstruction_and_localization(wam, tmp_path):
    arguments = "--size", 256, "--device", "cpu", "--json"
    save_model(tmp_path / "reference", save_room(tmp_path / "images", [-20, -10, 0, 10, 20]))
    save_view(tmp_path / "queries/query.png", make_camera(4, (320, 240)))
    report = wam("colmap-import", tmp_path, "--map", *arguments).json
    record = wam("localize", tmp_path, "--model", tmp_path / "reference", *arguments).json
    counts = [report["pairs_written"], report["tracks"], report["model"]["points"], record["inliers"]]
    expected, is_exact = load_golden("scene", {"counts": counts, "pose": record["pose"]})
    assert report["model"]["registered"] == 5
    assert counts == pytest.approx(expected["counts"], rel=0.005 if is_exact else 0.1)
    assert record["pose"] == pytest.approx(expected["pose"], abs=1e-4 if is_exact else 3e-3)
