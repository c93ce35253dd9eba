"""The correlation of matched patches' second derivatives. Plain correlation is dominated by the strongest edge."""

import numpy as np

from wamcli.kernels.jit import jit_kernel
from wamcli.matching.alignment import compute_default_spacing, make_patch_axes
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.lucas_kanade import sample_patch
from wamcli.matching.packed_pyramid import GrayPyramid

_PATCH_RADIUS = 10  # samples
_PATCH_SIDE = 2 * _PATCH_RADIUS + 1
_NOISE_LEVEL = 0.06  # of a second derivative, in the units of `GrayPyramid`


@jit_kernel
def _sample_patches(
    pixels: np.ndarray, table: np.ndarray, points: np.ndarray, axes: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(points)):
        sample_patch(pixels, table, points[i], axes[i], _PATCH_RADIUS, _PATCH_SIDE, _PATCH_SIDE, out[i])


def _compute_derivatives(gray: GrayPyramid, points: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return unit-length (3, n, samples) xx, yy and xy derivatives, saturated so that faint detail counts fully."""
    flat_patches = np.empty((len(points), _PATCH_SIDE**2), np.float32)
    _sample_patches(gray.pixels, gray.table, points, axes, flat_patches)
    patches = flat_patches.reshape(-1, _PATCH_SIDE, _PATCH_SIDE)
    xx, yy = np.diff(patches[:, 1:-1], 2, axis=2), np.diff(patches[:, :, 1:-1], 2, axis=1)
    xy = patches[:, 2:, 2:] + patches[:, :-2, :-2] - patches[:, 2:, :-2] - patches[:, :-2, 2:]
    saturated = np.tanh(np.stack([xx, yy, xy]) / _NOISE_LEVEL).reshape(3, len(points), -1)
    return saturated / (np.linalg.norm(saturated, axis=2, keepdims=True) + 1e-6)


def compute_detail_correlation(images: ImagePair, matches: Correspondences) -> np.ndarray:
    """Return for each aligned match the lowest correlation among its patches' three second derivatives."""
    axes = make_patch_axes(matches.scales, compute_default_spacing(images))
    derivatives0 = _compute_derivatives(images[0].gray, matches.points0, axes)
    derivatives1 = _compute_derivatives(images[1].gray, matches.points1, matches.local_affines @ axes)
    return (derivatives0 * derivatives1).sum(2).min(0)
