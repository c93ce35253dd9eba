import csv
import zlib
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from wamcli.geometry import transform_points

PARITY_DIRECTORY = Path(__file__).parent / "parity"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the images in ../shared/data")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FAST_ARGUMENTS = ("--preset", "fast", "--size", 256, "--device", "cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def make_parity_tensors():
    tensors = {}
    with (PARITY_DIRECTORY / "checkpoint-tensors.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            shape = () if row["shape"] == "scalar" else tuple(map(int, row["shape"].split("x")))
            if row["mean"] == "fixed":
                value = np.stack(np.meshgrid(*[np.linspace(-1, 1, 8)] * 2), -1)
            else:
                noise = np.random.RandomState(zlib.crc32(row["name"].encode())).standard_normal(shape)
                value = float(row["mean"]) + float(row["std"]) * noise
            tensors[row["name"]] = torch.tensor(value, dtype=torch.float32)
    return tensors


def make_texture(seed, width=320, height=240):
    """RGB noise with detail at every scale."""
    rng = np.random.default_rng(seed)
    layers = (rng.normal(size=(height // step + 2, width // step + 2, 3)) * step**0.2 for step in (2, 4, 8, 16, 32))
    total = sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers)
    total = total + 2 * total.mean(-1, keepdims=True)
    return np.clip(128 + 45 * total / total.std(), 0, 255).astype(np.uint8)


def compute_residuals(matches, second_from_first):
    """Return the offset of each inlier's second point from its true position."""
    return matches.keypoints1[matches.inliers] - transform_points(
        second_from_first, matches.keypoints0[matches.inliers]
    )


@contextmanager
def use_torch_threads(count):
    initial_count = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(initial_count)
