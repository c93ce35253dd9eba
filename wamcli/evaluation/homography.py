"""Homography ground truth in the layout of HPatches, and the corner error of an estimate from matches."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from wamcli.errors import InputError
from wamcli.geometry import Size, transform_points
from wamcli.io.discovery import find_images
from wamcli.io.text import read_matrix

AUC_THRESHOLDS_PIXELS = (3, 5, 10)
FAILURE_ERROR_PIXELS = 1e6
_MIN_MATCH_COUNT = 4


@dataclass(frozen=True)
class HomographyPair:
    scene: str
    images: tuple[Path, Path]
    second_from_first: np.ndarray  # 3x3, in pixels


def read_homography_set(directory: Path) -> list[HomographyPair]:
    """Read one sequence, or a directory of sequences. `H_1_N` is the homography from image `1` to image `N`."""
    images_by_stem = {(path.parent, path.stem): path for path in find_images(directory)}
    pairs = []
    for path in sorted(directory.glob("H_1_*")) or sorted(directory.glob("*/H_1_*")):
        stems = path.stem.split("_", 2)[1:]
        path0, path1 = (images_by_stem.get((path.parent, stem)) for stem in stems)
        if not path0 or not path1:
            raise InputError(f"{path}: expected images named {' and '.join(stems)} in the same directory")
        pairs.append(HomographyPair(path.parent.resolve().name, (path0, path1), read_matrix(path, 3)))
    if not pairs:
        raise InputError(f"{directory}: no pairs found; expected H_1_2, H_1_3, ... in it or in its subdirectories")
    return pairs


def score_homography(
    pair: HomographyPair, points0: np.ndarray, points1: np.ndarray, size0: Size, ransac_threshold: float
) -> float:
    """Estimate a homography from (n, 2) matches, and return its mean error at the corners of image 0.

    `size0` is that image's size. It, `ransac_threshold` and the error are in the pixels of the matches.
    """
    if len(points0) < _MIN_MATCH_COUNT:
        return FAILURE_ERROR_PIXELS
    estimate, _ = cv2.findHomography(points0, points1, cv2.RANSAC, ransac_threshold, maxIters=3000, confidence=0.99999)
    if estimate is None:
        return FAILURE_ERROR_PIXELS
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size0
    residuals = transform_points(estimate, corners) - transform_points(pair.second_from_first, corners)
    return float(np.fmin(np.linalg.norm(residuals, axis=1).mean(), FAILURE_ERROR_PIXELS))
