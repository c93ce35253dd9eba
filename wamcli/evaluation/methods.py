"""The methods that an evaluation scores: `wam`'s matcher, and RootSIFT."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from wamcli.io.images import read_image
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.matcher import Matcher
from wamcli.matching.reference import ReferencePipeline
from wamcli.matching.sift import extract_root_sift, match_by_ratio_test

ImageInputs = Sequence[Path | np.ndarray]


class MatchingMethod(ABC):
    label: str  # shown in reports
    cache_key: str  # changes whenever the matches could

    @abstractmethod
    def match(self, images: ImageInputs) -> Correspondences:
        """Match two images, and return points in their original pixels."""

    def match_resized(self, images: Sequence[np.ndarray], padded_side: int) -> Correspondences:
        """Match images that a protocol has resized. The published pipeline pads them to `padded_side` px, unless 0."""
        return self.match(images)


class WamMethod(MatchingMethod):
    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.cache_key = repr((matcher.compute_cache_key(), matcher.device.type, matcher.engine.precision))
        self.label = f"wam {matcher.preset}, {matcher.weights.name} weights, filter {matcher.options.filter}"

    def match(self, images: ImageInputs) -> Correspondences:
        matches = self.matcher.match(images[0], images[1])
        return Correspondences.from_points(matches.keypoints0, matches.keypoints1, matches.confidence)

    def match_resized(self, images: Sequence[np.ndarray], padded_side: int) -> Correspondences:
        if isinstance(self.matcher.pipeline, ReferencePipeline):
            return self.matcher.pipeline.match_resized(images, padded_side)
        return self.match(images)


class SiftMethod(MatchingMethod):
    """RootSIFT with the ratio test, on images reduced to `long_side` px, or at full size if that is None."""

    def __init__(self, long_side: int | None = None, max_keypoints: int = 8192) -> None:
        self.long_side, self.max_keypoints = long_side, max_keypoints
        self.cache_key = repr(("sift", long_side, max_keypoints, cv2.__version__))
        self.label = f"RootSIFT, {max_keypoints} points"

    def match(self, images: ImageInputs) -> Correspondences:
        decoded_images = [read_image(image, self.long_side) for image in images]
        (points0, descriptors0), (points1, descriptors1) = (
            extract_root_sift(cv2.cvtColor(decoded.pixels, cv2.COLOR_RGB2GRAY), self.max_keypoints)
            for decoded in decoded_images
        )
        indices0, indices1 = match_by_ratio_test(descriptors0, descriptors1).T
        similarities = (descriptors0[indices0] * descriptors1[indices1]).sum(1)
        matches = Correspondences.from_points(points0[indices0], points1[indices1], similarities)
        return matches.transform(*(decoded.original_from_pixels for decoded in decoded_images))
