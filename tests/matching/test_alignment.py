import numpy as np
import pytest
import torch

from tests.helpers import DEVICES, make_texture
from tests.matching.helpers import CENTER, SIZE, make_exact_matches, make_random_affine
from wamcli.geometry import make_affine, make_rotation, transform_points, warp_image
from wamcli.io.images import read_image
from wamcli.matching.alignment import align_matches
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.stage_options import (
    PassOptions,
)


@pytest.mark.parametrize("seed", range(5))
def test_alignment_is_subpixel_under_other_illumination(seed):
    rng = np.random.default_rng(seed)
    truth, pixels = make_random_affine(rng, np.pi, 2.5), make_texture(seed, *SIZE)
    other = (200 * (warp_image(pixels, truth, SIZE) / 255) ** 1.5).astype(np.uint8)
    initial = make_exact_matches(truth, 16)
    initial.points1[:] += rng.uniform(-2.5, 2.5, initial.points1.shape)
    aligned, _ = align_matches(
        (ImagePyramid(read_image(pixels), None), ImagePyramid(read_image(other), None)), initial, (1, 1), PassOptions()
    )
    errors = aligned.points1 - transform_points(truth, aligned.points0)
    assert len(aligned) > 0.9 * len(initial)
    assert np.median(np.linalg.norm(errors, axis=1)) < 0.15
    assert abs(errors.mean(0)).max() < 0.05


def add_shadows(pixels, edges):
    """Under soft horizontal and vertical stripes of shadow."""
    y, x = np.indices(pixels.shape[:2])
    light = 0.6 + 0.2 * (np.tanh(3 * np.sin((x + edges) / 5)) + np.tanh(3 * np.sin((y + edges) / 5)))
    return (pixels * light[..., None]).astype(np.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_alignment_follows_texture_and_not_shadows(seed):
    pixels, initial = make_texture(seed, *SIZE), make_exact_matches(np.eye(3), 16)
    aligned, _ = align_matches(
        [ImagePyramid(read_image(add_shadows(pixels, edges)), None) for edges in (0, 3)], initial, (1, 1), PassOptions()
    )
    errors = np.linalg.norm(aligned.points1 - aligned.points0, axis=1)
    assert (errors < 0.5).sum() > 0.7 * len(initial)  # On gray patches, about 0.15 do.


@pytest.mark.parametrize("seed", range(3))
def test_different_textures_under_equal_shadows_seldom_align(seed):
    images = [ImagePyramid(read_image(add_shadows(make_texture(seed + other, *SIZE), 0)), None) for other in (0, 10)]
    initial = make_exact_matches(np.eye(3), 16)
    assert len(align_matches(images, initial, (1, 1), PassOptions())[0]) < 0.4 * len(
        initial
    )  # On gray patches, about 0.7 do.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(2))
def test_torch_alignment_agrees_with_numba(seed, device):
    rng = np.random.default_rng(seed)
    truth, pixels = make_random_affine(rng, np.pi, 2), make_texture(seed, *SIZE)
    other, initial = warp_image(pixels, truth, SIZE), make_exact_matches(truth, 24)
    other[:, :300] = make_texture(9, *SIZE)[:, :300]
    initial.points1[:] += rng.uniform(-4, 4, initial.points1.shape)
    (expected, rows), (actual, torch_rows) = (
        align_matches(
            [ImagePyramid(read_image(pixels), None, device_or_none) for pixels in (pixels, other)],
            initial,
            (2, 2),
            PassOptions(),
        )
        for device_or_none in (None, torch.device(device))
    )
    assert 0.3 * len(initial) < len(rows) < 0.9 * len(initial) and len(np.setxor1d(rows, torch_rows)) <= 2
    offsets = actual.points1[np.isin(torch_rows, rows)] - expected.points1[np.isin(rows, torch_rows)]
    assert 0 < np.quantile(abs(offsets), 0.95) < 0.005


def test_sparse_subset_is_aligned_first():
    truth, pixels = make_affine(make_rotation(0.1), CENTER, CENTER), make_texture(0, *SIZE)
    images = [ImagePyramid(read_image(pixels), None) for pixels in (pixels, warp_image(pixels, truth, SIZE))]
    initial = make_exact_matches(truth, 8)
    all_indices, sparse_indices = (
        align_matches(images, initial, (1, 1), PassOptions())[1],
        align_matches(images, initial, (1, 1), PassOptions(), target_count=500)[1],
    )
    assert 500 < len(sparse_indices) < 0.6 * len(all_indices) and set(sparse_indices) < set(all_indices)
    initial.points1[initial.points0[:, 0] > 150] += 3000
    assert set(align_matches(images, initial, (1, 1), PassOptions(), target_count=500)[1]) == set(
        align_matches(images, initial, (1, 1), PassOptions())[1]
    )
