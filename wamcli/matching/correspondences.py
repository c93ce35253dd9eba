"""Point correspondences with their local affine transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from wamcli.geometry import transform_points


@dataclass(frozen=True)
class Correspondences:
    points0: np.ndarray  # (n, 2)
    points1: np.ndarray  # (n, 2)
    confidence: np.ndarray  # (n,)
    local_affines: np.ndarray  # (n, 2, 2): the Jacobian of image 1's coordinates by image 0's

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(self.points0[index], self.points1[index], self.confidence[index], self.local_affines[index])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    def from_points(cls, points0: np.ndarray, points1: np.ndarray, confidence: np.ndarray) -> Self:
        """With the identity as every local affine."""
        return cls(points0, points1, confidence, np.tile(np.eye(2), (len(confidence), 1, 1)))

    @classmethod
    def empty(cls) -> Self:
        return cls.from_points(np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0))

    @property
    def scales(self) -> np.ndarray:
        """(n,): the magnification in image 1 relative to image 0."""
        return np.sqrt(abs(np.linalg.det(self.local_affines)))

    def swap(self) -> Self:
        """Return the same matches from image 1 to image 0."""
        (a, b), (c, d) = self.local_affines.transpose(1, 2, 0)
        inverses = np.array([[d, -b], [-c, a]]) / (a * d - b * c)
        return type(self)(self.points1, self.points0, self.confidence, inverses.transpose(2, 0, 1))

    def transform(self, affine0: np.ndarray, affine1: np.ndarray) -> Self:
        """Return the same matches after a 3x3 affine change of each image's coordinates."""
        local_affines = affine1[:2, :2] @ self.local_affines @ np.linalg.inv(affine0[:2, :2])
        points0, points1 = transform_points(affine0, self.points0), transform_points(affine1, self.points1)
        return type(self)(points0, points1, self.confidence, local_affines)

    def sort_by_confidence(self) -> Self:
        """Return the matches in descending order of confidence; ties keep their order."""
        return self[np.argsort(-self.confidence, kind="stable")]


def select_one_per_cell(points: np.ndarray, cell_side: float) -> np.ndarray:
    """Return the ascending indices of the first of `points` in each cell of a square grid."""
    cells = np.floor(points / cell_side).astype(np.int64)
    return np.sort(np.unique(cells[:, 0] + (cells[:, 1] << 32), return_index=True)[1])
