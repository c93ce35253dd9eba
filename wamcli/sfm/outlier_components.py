"""Detecting matches between two different windows of one facade, which satisfy the epipolar constraint."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from wamcli.matching.correspondences import Correspondences
from wamcli.sfm.options import OutlierComponentOptions


def _compute_excess_residuals(
    matches: Correspondences, indices: np.ndarray, predictors: np.ndarray, drift_ratio: float
) -> np.ndarray:
    """Return the residuals of `indices` under the local affines of `predictors`, in the pixels of image 0.

    Each is reduced by `drift_ratio` times the distance between the two matches.
    """
    x, y = (matches.points0[indices, axis] - matches.points0[predictors, axis] for axis in (0, 1))
    u, v = (matches.points1[indices, axis] - matches.points1[predictors, axis] for axis in (0, 1))
    a, b, c, d = matches.swap().local_affines.reshape(-1, 4).T[:, predictors]
    return np.sqrt((a * u + b * v - x) ** 2 + (c * u + d * v - y) ** 2) - drift_ratio * np.sqrt(x * x + y * y)


def find_outlier_components(matches: Correspondences, side: float, options: OutlierComponentOptions) -> np.ndarray:
    """Return the (n,) mask of the matches in small smooth components that disagree with the dominant components.

    `side` is the nominal side of image 0, in px.
    """
    count, points = len(matches), matches.points0
    if count <= options.neighbor_count:
        return np.zeros(count, bool)
    indices = np.repeat(np.arange(count), options.neighbor_count)
    neighbors = KDTree(points).query(points, options.neighbor_count + 1)[1][:, 1:].ravel()
    residuals = _compute_excess_residuals(matches, indices, neighbors, options.neighbor_drift_ratio)
    is_edge = residuals < options.neighbor_tolerance * side
    adjacency = coo_array((is_edge[is_edge], (indices[is_edge], neighbors[is_edge])), (count, count))
    _, labels = connected_components(adjacency)
    sizes = np.bincount(labels)
    dominant = np.flatnonzero(sizes[labels] >= options.min_dominant_ratio * sizes.max())
    nearest_dominant = dominant[KDTree(points[dominant]).query(points)[1]]
    residuals = _compute_excess_residuals(matches, np.arange(count), nearest_dominant, options.outlier_drift_ratio)
    return (np.bincount(labels, residuals > options.outlier_tolerance * side) > sizes / 2)[labels]
