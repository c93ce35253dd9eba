"""The stored form of a matched pair: sparse control points, which predict the position of any nearby point."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from wamcli.geometry import compute_nominal_side
from wamcli.matching.alignment import MIN_SUPPORTED_CONFIDENCE
from wamcli.matching.correspondences import Correspondences, select_one_per_cell
from wamcli.matching.estimation import compute_pixels_per_unit, compute_sampson_residual
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.results import Geometry, TwoViewEstimate
from wamcli.sfm.options import PairMatchOptions
from wamcli.sfm.outlier_components import find_outlier_components


def _find_distorted_inliers(
    matches: Correspondences, fundamental: np.ndarray, pixels_per_unit: float, options: PairMatchOptions
) -> np.ndarray:
    """Return the (n,) mask of the matches whose epipolar residual equals their neighbors', as under lens distortion."""
    residuals = compute_sampson_residual(fundamental, matches.points0, matches.points1)
    candidates = np.flatnonzero(abs(residuals) < options.max_distortion_residual * pixels_per_unit)
    is_smooth = np.zeros(len(matches), bool)
    if len(candidates) > options.distortion_candidate_threshold:
        points = matches.points0[candidates]
        neighborhoods = residuals[candidates][KDTree(points).query(points, options.distortion_neighbor_count + 1)[1]]
        differences = np.quantile(abs(neighborhoods - neighborhoods[:, :1]), options.distortion_quantile, axis=1)
        is_smooth[candidates] = differences < options.max_residual_difference * pixels_per_unit
    return is_smooth


@dataclass(frozen=True)
class Prediction:
    """The positions in image 1 of the m points that have a control point nearby. Distances are in px."""

    indices: np.ndarray  # (m,) into the given points
    points: np.ndarray  # (m, 2)
    local_affines: np.ndarray  # (m, 2, 2)
    distances: np.ndarray  # (m,) to the nearest control point
    epipolar_residuals: np.ndarray  # (m,) of that control point


@dataclass(frozen=True)
class PairMatches:
    """In the pixels of the upright original images. An unverified pair has no control points."""

    control_points: Correspondences
    geometry: Geometry | None

    def __len__(self) -> int:
        return len(self.control_points)

    @property
    def nbytes(self) -> int:
        """An estimate that includes the k-d tree."""
        return 1000 + 120 * len(self)

    @classmethod
    def from_estimate(
        cls,
        matches: Correspondences,
        estimate: TwoViewEstimate,
        images: ImagePair,
        options: PairMatchOptions,
        is_wide_angle: bool,
    ) -> Self:
        """Select control points among `matches`, which are in the pixels of `images`.

        A wide-angle pair keeps every locally supported match and no geometry; its tracks are verified on rays.
        """
        if not estimate.is_verified or estimate.geometry is None:
            return cls(Correspondences.empty(), None)
        inliers, sides = estimate.inliers.copy(), [compute_nominal_side(image.size) for image in images]
        if is_wide_angle:
            inliers |= estimate.valid_mask & (matches.confidence > MIN_SUPPORTED_CONFIDENCE)
        elif estimate.geometry.kind == "fundamental" and inliers.mean() > options.min_inlier_ratio:
            pixels_per_unit = compute_pixels_per_unit(images[0].size)
            inliers |= _find_distorted_inliers(matches, estimate.geometry.matrix, pixels_per_unit, options)
        matches = matches[inliers & (np.linalg.det(matches.local_affines) > options.min_determinant)]
        matches = matches[np.argsort(-matches.confidence, kind="stable")]
        selected0 = select_one_per_cell(matches.points0, sides[0] / options.cells_per_side)
        selected1 = select_one_per_cell(matches.points1, sides[1] / options.cells_per_side)
        matches = matches[np.union1d(selected0, selected1)]
        outliers0 = find_outlier_components(matches, sides[0], options.outlier_components)
        outliers1 = find_outlier_components(matches.swap(), sides[1], options.outlier_components)
        transforms = [image.decoded.original_from_pixels for image in images]
        geometry = None if is_wide_angle else estimate.geometry.transform(*transforms)
        return cls(matches[~(outliers0 | outliers1)].transform(*transforms), geometry)

    def swap(self) -> Self:
        if self.geometry is None:
            return type(self)(self.control_points.swap(), None)
        kind, matrix = self.geometry.kind, self.geometry.matrix
        swapped_matrix = matrix.T if kind == "fundamental" else np.linalg.pinv(matrix)
        return type(self)(self.control_points.swap(), Geometry(kind, swapped_matrix))

    def compute_epipolar_residuals(self, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        """Return signed Sampson distances in px; zeros for a homography, where only control points constrain them."""
        if self.geometry is None or self.geometry.kind == "homography":
            return np.zeros(len(points0))
        return compute_sampson_residual(self.geometry.matrix, points0, points1)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.control_points.points0, balanced_tree=False, compact_nodes=False)

    def predict_points(self, points: np.ndarray, search_radius: float, neighbor_count: int = 1) -> Prediction:
        """Map (n, 2) `points` of image 0 by the local affines of the control points within `search_radius` px.

        The result is the median over the nearest `neighbor_count`; several suit control points that were not aligned.
        """
        ranks = list(range(1, neighbor_count + 1))
        distances, nearest = self._tree.query(points, ranks, distance_upper_bound=search_radius)
        indices = np.flatnonzero(np.isfinite(distances[:, 0]))
        distances, nearest = distances[indices], nearest[indices]
        neighbors = self.control_points[np.where(np.isfinite(distances), nearest, nearest[:, :1])]
        offsets = points[indices, None] - neighbors.points0
        predicted = neighbors.points1 + np.einsum("nkij,nkj->nki", neighbors.local_affines, offsets)
        residuals = self.compute_epipolar_residuals(neighbors.points0[:, 0], neighbors.points1[:, 0])
        return Prediction(
            indices, np.median(predicted, axis=1), neighbors.local_affines[:, 0], distances[:, 0], residuals
        )
