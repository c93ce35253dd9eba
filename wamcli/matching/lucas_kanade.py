"""Inverse-compositional Lucas-Kanade alignment of affine patches, in Numba.

The constants are fixed at compile time, so that the loops over a patch vectorize. Distances are in samples.
"""

import numpy as np

from wamcli.kernels.jit import jit_kernel
from wamcli.matching.packed_pyramid import LEVELS_PER_OCTAVE

PATCH_RADIUS = 7
PATCH_SIDE = 2 * PATCH_RADIUS + 1
ROW_STRIDE = 16  # patch rows are padded to one vector; the last column has no weight
PATCH_LENGTH = PATCH_SIDE * ROW_STRIDE
MAX_SEARCH_RADIUS = 3
REGION_STRIDE = ROW_STRIDE + 2 * MAX_SEARCH_RADIUS
WEIGHT_SIGMA = 4.5
SHAPE_PRIOR, SHIFT_PRIOR = 1.5, 1e-4  # The first constrains the affine where the texture does not.
SHIFT_COST = 0.012  # in correlation, for each squared sample
DAMPING = 0.6  # Central differences underestimate gradients.
MAX_ITERATIONS, ABORT_CORRELATION = 8, 0.2
CONVERGED_STEP, MAX_DISPLACEMENT = 0.02, 2.5
Array = np.ndarray
f32 = np.float32


@jit_kernel
def sample_patch(
    pixels: Array, table: Array, center: Array, axes: Array, radius: int, rows: int, columns: int, out: Array
) -> None:
    """`out[row * columns + column]` is the image at `center + axes @ (column - radius, row - radius)`."""
    spacing = abs(axes[0, 0] * axes[1, 1] - axes[0, 1] * axes[1, 0]) ** 0.5
    level = int(min(max(LEVELS_PER_OCTAVE * np.log2(spacing + 1e-9) + 0.5, 0), len(table) - 1))
    width, height = table[level, 1], table[level, 2]
    image = pixels[table[level, 0] :]
    scale_x, scale_y = width / table[0, 1], height / table[0, 2]
    x_per_column, x_per_row = f32(axes[0, 0] * scale_x), f32(axes[0, 1] * scale_x)
    y_per_column, y_per_row = f32(axes[1, 0] * scale_y), f32(axes[1, 1] * scale_y)
    x_first = f32((center[0] + 0.5) * scale_x - 0.5 - radius * (x_per_column + x_per_row))
    y_first = f32((center[1] + 0.5) * scale_y - 0.5 - radius * (y_per_column + y_per_row))
    x_last, y_last, stride, one = f32(width - 1.002), f32(height - 1.002), np.uint64(width), np.uint64(1)
    for row in range(rows):
        line = out[row * columns :]
        for column in range(columns):
            x = x_first + x_per_row * f32(row) + x_per_column * f32(column)
            y = y_first + y_per_row * f32(row) + y_per_column * f32(column)
            # Written so that NaN also ends up inside the image.
            x, y = min(x, x_last) if x > 0 else f32(0), min(y, y_last) if y > 0 else f32(0)
            left, top = np.int32(x), np.int32(y)
            fraction_x, fraction_y, index = x - f32(left), y - f32(top), np.uint64(top) * stride + np.uint64(left)
            upper = image[index] + fraction_x * (image[index + one] - image[index])
            lower = image[index + stride] + fraction_x * (image[index + stride + one] - image[index + stride])
            line[column] = upper + fraction_y * (lower - upper)


@jit_kernel
def _compute_dot_product(first: Array, second: Array) -> np.float32:
    total = f32(0)
    for k in range(PATCH_LENGTH):
        total += first[k] * second[k]
    return total


@jit_kernel
def _standardize_patch(patch: Array, root_weights: Array) -> np.float32:
    """Weight the patch, remove its mean and scale it to length 1. Return its contrast."""
    for k in range(PATCH_LENGTH):
        patch[k] *= root_weights[k]
    mean = _compute_dot_product(patch, root_weights)
    for k in range(PATCH_LENGTH):
        patch[k] -= mean * root_weights[k]
    contrast = np.sqrt(_compute_dot_product(patch, patch)) + f32(1e-3)
    for k in range(PATCH_LENGTH):
        patch[k] /= contrast
    return contrast


@jit_kernel
def _search_shift(template: Array, root_weights: Array, region: Array, search_radius: int) -> tuple[int, int]:
    """The whole-sample shift with the highest correlation, nearer shifts winning ties."""
    best, best_x, best_y = f32(-2), 0, 0
    region -= region[(MAX_SEARCH_RADIUS + PATCH_RADIUS) * REGION_STRIDE + MAX_SEARCH_RADIUS + PATCH_RADIUS]
    strip = np.empty((PATCH_SIDE + 2 * MAX_SEARCH_RADIUS) * ROW_STRIDE, np.float32)
    for x in range(-search_radius, search_radius + 1):
        for row in range(PATCH_SIDE + 2 * MAX_SEARCH_RADIUS):
            source, target = region[row * REGION_STRIDE + MAX_SEARCH_RADIUS + x :], strip[row * ROW_STRIDE :]
            for column in range(ROW_STRIDE):
                target[column] = source[column]
        for y in range(-search_radius, search_radius + 1):
            window = strip[(MAX_SEARCH_RADIUS + y) * ROW_STRIDE :]
            product, mean, square = f32(0), f32(0), f32(0)
            for k in range(PATCH_LENGTH):
                value = window[k] * root_weights[k]
                product += value * template[k]
                mean += value * root_weights[k]
                square += value * value
            score = product / np.sqrt(max(square - mean * mean, f32(1e-6))) - f32(SHIFT_COST * (x * x + y * y))
            if score > best:
                best, best_x, best_y = score, x, y
    return best_x, best_y


@jit_kernel
def _invert_matrix(matrix: Array) -> None:
    """In place, for a positive definite matrix."""
    size = len(matrix)
    for pivot in range(size):
        scale, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1
        for column in range(size):
            matrix[pivot, column] *= scale
        for row in range(size):
            if row != pivot:
                factor, matrix[row, pivot] = matrix[row, pivot], 0
                for column in range(size):
                    matrix[row, column] -= factor * matrix[pivot, column]


@jit_kernel
def _linearize_template(
    bordered: Array, root_weights: Array, template: Array, jacobian: Array, inverse: Array
) -> np.float32:
    """The standardized template, its derivatives by shift and shape, and the inverse of their normal matrix."""
    for row in range(PATCH_SIDE):
        for column in range(ROW_STRIDE):
            index, k = (row + 1) * (ROW_STRIDE + 2) + column + 1, row * ROW_STRIDE + column
            template[k] = bordered[index]
            jacobian[0, k] = (bordered[index + 1] - bordered[index - 1]) * f32(0.5) * root_weights[k]
            jacobian[1, k] = (
                (bordered[index + ROW_STRIDE + 2] - bordered[index - ROW_STRIDE - 2]) * f32(0.5) * root_weights[k]
            )
            x, y = f32(column - PATCH_RADIUS), f32(row - PATCH_RADIUS)
            jacobian[2, k], jacobian[3, k] = jacobian[0, k] * x, jacobian[0, k] * y
            jacobian[4, k], jacobian[5, k] = jacobian[1, k] * x, jacobian[1, k] * y
    contrast = _standardize_patch(template, root_weights)
    for i in range(6):
        # A total_update of brightness or gain is no evidence of motion.
        derivative = jacobian[i]
        brightness, gain = _compute_dot_product(derivative, root_weights), _compute_dot_product(derivative, template)
        for k in range(PATCH_LENGTH):
            derivative[k] = (derivative[k] - brightness * root_weights[k] - gain * template[k]) / contrast
        for j in range(i + 1):
            inverse[i, j] = inverse[j, i] = _compute_dot_product(derivative, jacobian[j])
        inverse[i, i] += SHAPE_PRIOR if i >= 2 else SHIFT_PRIOR
    _invert_matrix(inverse)
    return contrast


@jit_kernel
def compute_standard_error(correlation: Array, variance: Array) -> Array:
    """A position's standard error in samples, assuming about 40 independent samples in a patch."""
    return np.sqrt(variance * (1.002 - correlation**2) / 40)


@jit_kernel
def align_patches(
    start: int, stop: int, pixels0: Array, table0: Array, pixels1: Array, table1: Array, points0: Array, axes0: Array,
    points1: Array, axes1: Array, search_radius: int, max_elongation: float, quality: Array,
) -> None:  # fmt: skip
    """Update `points1` and `axes1`, by a correlation search and then inverse-compositional Gauss-Newton steps.

    `axes` are the two sample steps of each patch, as columns. A row of `quality` becomes: the correlation; the shift's
    variance along its worst direction, and its best, for a residual of length 1; and the lower contrast. A patch
    whose two variances differ by more than `max_elongation` is not aligned, and gets a correlation of 0.
    """
    root_weights = np.zeros(PATCH_LENGTH, np.float32)
    for row in range(PATCH_SIDE):
        for column in range(PATCH_SIDE):
            root_weights[row * ROW_STRIDE + column] = np.exp(
                -((row - PATCH_RADIUS) ** 2 + (column - PATCH_RADIUS) ** 2) / (4 * WEIGHT_SIGMA**2)
            )
    root_weights /= np.sqrt(_compute_dot_product(root_weights, root_weights))
    region = np.empty((PATCH_SIDE + 2 * MAX_SEARCH_RADIUS) * REGION_STRIDE, np.float32)
    template, patch, jacobian = (
        np.empty(PATCH_LENGTH, np.float32),
        np.empty(PATCH_LENGTH, np.float32),
        np.empty((6, PATCH_LENGTH), np.float32),
    )
    inverse, gradient, update, total_update = np.empty((6, 6)), np.empty(6), np.empty(6), np.empty(6)
    for i in range(start, stop):
        point, axes = points1[i], axes1[i]
        sample_patch(pixels0, table0, points0[i], axes0[i], PATCH_RADIUS + 1, PATCH_SIDE + 2, ROW_STRIDE + 2, region)
        contrast = _linearize_template(region, root_weights, template, jacobian, inverse)
        mean_variance = (inverse[0, 0] + inverse[1, 1]) / 2
        half_gap = np.hypot((inverse[0, 0] - inverse[1, 1]) / 2, inverse[0, 1])
        quality[i, 0], quality[i, 1], quality[i, 2], quality[i, 3] = (
            0,
            mean_variance + half_gap,
            mean_variance - half_gap,
            contrast,
        )
        if mean_variance + half_gap > max_elongation * (mean_variance - half_gap):
            continue
        if search_radius:
            sample_patch(
                pixels1,
                table1,
                point,
                axes,
                PATCH_RADIUS + MAX_SEARCH_RADIUS,
                PATCH_SIDE + 2 * MAX_SEARCH_RADIUS,
                REGION_STRIDE,
                region,
            )
            x, y = _search_shift(template, root_weights, region, search_radius)
            point[0] += axes[0, 0] * x + axes[0, 1] * y
            point[1] += axes[1, 0] * x + axes[1, 1] * y
        total_update[:] = 0
        correlation, other_contrast = f32(0), f32(0)
        for _ in range(MAX_ITERATIONS):
            sample_patch(pixels1, table1, point, axes, PATCH_RADIUS, PATCH_SIDE, ROW_STRIDE, patch)
            other_contrast = _standardize_patch(patch, root_weights)
            correlation = _compute_dot_product(patch, template)
            if correlation < ABORT_CORRELATION:
                break
            for j in range(6):
                gradient[j] = _compute_dot_product(jacobian[j], patch) / correlation - (
                    SHAPE_PRIOR * total_update[j] if j >= 2 else 0
                )
            for j in range(6):
                update[j] = 0
                for k in range(6):
                    update[j] += DAMPING * inverse[j, k] * gradient[k]
                total_update[j] += update[j]
            for row in range(2):
                x_step, y_step = axes[row, 0], axes[row, 1]
                point[row] -= x_step * update[0] + y_step * update[1]
                axes[row, 0] -= x_step * update[2] + y_step * update[4]
                axes[row, 1] -= x_step * update[3] + y_step * update[5]
            if update[0] ** 2 + update[1] ** 2 < CONVERGED_STEP**2:
                break
        has_diverged = total_update[0] ** 2 + total_update[1] ** 2 > MAX_DISPLACEMENT**2
        quality[i, 0], quality[i, 3] = 0 if has_diverged else correlation, min(contrast, other_contrast)
