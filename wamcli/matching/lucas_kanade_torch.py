"""Lucas-Kanade alignment in plain torch, all patches positions once: for a GPU, and as the oracle of the CPU kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from wamcli.matching import lucas_kanade
from wamcli.matching.lucas_kanade import PATCH_RADIUS, PATCH_SIDE, SHAPE_PRIOR
from wamcli.matching.packed_pyramid import LEVELS_PER_OCTAVE

PyramidTensors = tuple[Tensor, Tensor]  # the pixels and the table of a `BandpassPyramid`


def _make_offsets(radius: int, like: Tensor) -> Tensor:
    """(side * side, 2) as (x, y), row by row."""
    axis = torch.arange(-radius, radius + 1, device=like.device, dtype=like.dtype)
    return torch.cartesian_prod(axis, axis).flip(1)


def _sample_patches(pyramid: PyramidTensors, centers: Tensor, axes: Tensor, radius: int) -> Tensor:
    """(n, side, side), each from the level that suits its spacing."""
    pixels, table = pyramid
    spacing = (axes[:, 0, 0] * axes[:, 1, 1] - axes[:, 0, 1] * axes[:, 1, 0]).abs().sqrt()
    level = table[(LEVELS_PER_OCTAVE * spacing.log2() + 0.5).nan_to_num().clamp(0, len(table) - 1).long(), None]
    start, size = level[..., 0], level[..., 1:]
    positions = (centers[:, None] + _make_offsets(radius, axes) @ axes.mT + 0.5) * (size / table[0, 1:]) - 0.5
    positions = positions.nan_to_num().clamp(min=0).minimum(size - 1.002)
    (left, top), (fraction_x, fraction_y), width = (
        positions.long().unbind(-1),
        positions.frac().unbind(-1),
        size[..., 0],
    )
    first = start + top * width + left
    upper, lower = (pixels[row].lerp(pixels[row + 1], fraction_x) for row in (first, first + width))
    return upper.lerp(lower, fraction_y).unflatten(1, (2 * radius + 1, -1))


def _standardize_patches(patch: Tensor, root_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Flat, weighted, without its mean and of length 1; and its contrast."""
    weighted = patch.flatten(1) * root_weights
    centered = weighted - (weighted @ root_weights)[:, None] * root_weights
    contrast = centered.norm(dim=1) + 1e-3
    return centered / contrast[:, None], contrast


def _search_shifts(template: Tensor, root_weights: Tensor, region: Tensor, search_radius: int) -> Tensor:
    region = region - region[:, PATCH_RADIUS + search_radius, PATCH_RADIUS + search_radius, None, None]
    filters, weights = (
        (template * root_weights).view(-1, 1, PATCH_SIDE, PATCH_SIDE),
        root_weights.square().view(1, 1, PATCH_SIDE, PATCH_SIDE),
    )
    product = functional.conv2d(region[None], filters, groups=len(region))[0].flatten(1)
    mean, square = (functional.conv2d(power[:, None], weights).flatten(1) for power in (region, region.square()))
    shifts = _make_offsets(search_radius, region)
    scores = product / (square - mean.square()).clamp(min=1e-6).sqrt()
    return shifts[(scores - lucas_kanade.SHIFT_COST * shifts.square().sum(1)).argmax(1)]


def _compute_jacobian(bordered: Tensor, root_weights: Tensor, template: Tensor) -> Tensor:
    """(n, 6, samples): by shift and shape, less what a total_update of brightness or gain explains."""
    gradient_x = (bordered[:, 1:-1, 2:] - bordered[:, 1:-1, :-2]).flatten(1)
    gradient_y = (bordered[:, 2:, 1:-1] - bordered[:, :-2, 1:-1]).flatten(1)
    x, y = _make_offsets(PATCH_RADIUS, bordered).T
    jacobian = (
        torch.stack([gradient_x, gradient_y, gradient_x * x, gradient_x * y, gradient_y * x, gradient_y * y], 1)
        * root_weights
        / 2
    )
    return (
        jacobian
        - (jacobian @ root_weights)[..., None] * root_weights
        - jacobian @ template[..., None] * template[:, None]
    )


def align_patches(
    first: PyramidTensors,
    second: PyramidTensors,
    points0: Tensor,
    axes0: Tensor,
    points1: Tensor,
    axes1: Tensor,
    *,
    search_radius: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The new `points1` and `axes1`, and the quality, as `lucas_kanade.align_patches` describes them."""
    root_weights = functional.normalize(
        (_make_offsets(PATCH_RADIUS, axes0).square().sum(1) / -((2 * lucas_kanade.WEIGHT_SIGMA) ** 2)).exp(), dim=0
    )
    bordered = _sample_patches(first, points0, axes0, PATCH_RADIUS + 1)
    template, contrast = _standardize_patches(bordered[:, 1:-1, 1:-1], root_weights)
    jacobian = _compute_jacobian(bordered, root_weights, template) / contrast[:, None, None]
    prior = axes0.new_tensor([0, 0, *[SHAPE_PRIOR] * 4])
    inverse = torch.linalg.inv_ex(jacobian @ jacobian.mT + prior.clamp(min=lucas_kanade.SHIFT_PRIOR).diag()).inverse
    if search_radius:
        shifts = _search_shifts(
            template, root_weights, _sample_patches(second, points1, axes1, PATCH_RADIUS + search_radius), search_radius
        )
        points1 = points1 + (axes1 @ shifts[..., None])[..., 0]

    total_update, is_active = axes0.new_zeros(len(axes0), 6), torch.ones_like(contrast, dtype=torch.bool)
    correlation = other_contrast = torch.zeros_like(contrast)
    for _ in range(lucas_kanade.MAX_ITERATIONS):
        patch, new_contrast = _standardize_patches(_sample_patches(second, points1, axes1, PATCH_RADIUS), root_weights)
        correlation = (patch * template).sum(1).where(is_active, correlation)
        other_contrast = new_contrast.where(is_active, other_contrast)
        is_active = is_active & (correlation >= lucas_kanade.ABORT_CORRELATION)
        gradient = jacobian @ patch[..., None] / correlation[:, None, None] - (prior * total_update)[..., None]
        update = (lucas_kanade.DAMPING * inverse @ gradient)[..., 0].where(is_active[:, None], 0)
        points1, axes1 = points1 - (axes1 @ update[:, :2, None])[..., 0], axes1 - axes1 @ update[:, 2:].view(-1, 2, 2)
        total_update, is_active = (
            total_update + update,
            is_active & (update[:, :2].norm(dim=1) >= lucas_kanade.CONVERGED_STEP),
        )

    correlation = correlation.where(total_update[:, :2].norm(dim=1) <= lucas_kanade.MAX_DISPLACEMENT, 0)
    mean_variance = (inverse[:, 0, 0] + inverse[:, 1, 1]) / 2
    half_gap = torch.hypot(inverse[:, 0, 0] - mean_variance, inverse[:, 0, 1])
    quality = correlation, mean_variance + half_gap, mean_variance - half_gap, contrast.minimum(other_contrast)
    return points1, axes1, torch.stack(quality, 1)
