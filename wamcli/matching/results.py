"""The result of matching a pair: its geometry, its inliers, and the reason if it was rejected."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple, Self

import numpy as np

from wamcli.matching.correspondences import Correspondences

GeometryKind = Literal["fundamental", "homography"]


@dataclass(frozen=True)
class Geometry:
    """`matrix` maps a point of image 0 to a point (homography) or an epipolar line (fundamental) in image 1."""

    kind: GeometryKind
    matrix: np.ndarray  # 3x3

    def transform(self, affine0: np.ndarray, affine1: np.ndarray) -> Self:
        """Return the geometry after a change of coordinates, scaled to determinant 1 (homography) or norm 1."""
        if self.kind == "homography":
            matrix = affine1 @ self.matrix @ np.linalg.inv(affine0)
            return replace(self, matrix=matrix / (np.cbrt(np.linalg.det(matrix)) or 1))
        matrix = np.linalg.inv(affine1).T @ self.matrix @ np.linalg.inv(affine0)
        return replace(self, matrix=matrix / np.linalg.norm(matrix))


class Rejection(Enum):
    """Why a pair is not verified. The values are shown to users."""

    IMAGE_TOO_SMALL = "an image has a side under 16 px"
    TOO_FEW_MATCHES = "too few matches to estimate a geometry"
    TEXTURELESS = "the matches lie on textureless areas"
    OVERLAY = "the inliers lie on an isolated patch, such as a caption or watermark"
    TOO_FEW_INLIERS = "no more inliers than unrelated images give by chance"
    CLUSTERED = "the inliers cover too little of either image"
    LOW_INLIER_RATIO = "too few of the matches fit one geometry"
    DIFFERENT_DETAIL = "the inliers differ in fine detail, as on similar but distinct buildings"
    NO_REGION = "no inlier propagates over its surface, as on similar but distinct skylines"


@dataclass(frozen=True)
class TwoViewEstimate:
    geometry: Geometry | None  # the best one found, verified or not
    inliers: np.ndarray  # (n,) bool
    valid_mask: np.ndarray  # (n,) bool: the matches that are on texture, and not on an overlay
    rejection: Rejection | None
    overlay_match_count: int = 0

    @classmethod
    def empty(cls, match_count: int, rejection: Rejection, overlay_match_count: int = 0) -> Self:
        return cls(None, np.zeros(match_count, bool), np.zeros(match_count, bool), rejection, overlay_match_count)

    @property
    def is_verified(self) -> bool:
        return self.rejection is None

    def reject(self, rejection: Rejection) -> Self:
        """Return the estimate as rejected. Its inliers may still seed a pass, so only valid ones are kept."""
        return replace(self, inliers=self.inliers & self.valid_mask, rejection=rejection)


class PairResult(NamedTuple):
    matches: Correspondences  # in pyramid pixels
    estimate: TwoViewEstimate
