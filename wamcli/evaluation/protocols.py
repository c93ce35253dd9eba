"""Evaluation protocols: how the pairs of each dataset are resized, matched and scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wamcli.evaluation.dataset_kinds import DatasetKind
from wamcli.evaluation.datasets import EvaluationPair
from wamcli.evaluation.homography import AUC_THRESHOLDS_PIXELS, HomographyPair, score_homography
from wamcli.evaluation.methods import MatchingMethod
from wamcli.evaluation.pose import AUC_THRESHOLDS_DEGREES, PosePair, compute_epipolar_precision, score_pose
from wamcli.geometry import Size, get_size
from wamcli.io.images import read_image
from wamcli.io.metadata import read_metadata
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.reference import compute_reference_size, make_reference_scale, resize_bicubic

Scores = dict[str, float]  # "error", and for some protocols "precision"
PublishedAucs = dict[str, Sequence[float]]  # by method, in percent at each AUC threshold

# The published protocols define these values.
_POSE_RANSAC_THRESHOLD = 0.5  # px
_MEGADEPTH_EPIPOLAR_THRESHOLD, _SCANNET_EPIPOLAR_THRESHOLD = 1e-4, 5e-4  # squared, in normalized coordinates
_SCANNET_SIZE = (640, 480)  # px, to which its intrinsics refer
_HPATCHES_RANSAC_THRESHOLD = 3  # px, of the resized images
_HPATCHES_MAX_MATCH_COUNT = 1000

# All published AUCs are from arXiv 2610.30799, tables 1, 2 and 14.
_MEGADEPTH_AUCS_BY_SIZE = {
    480: (55.9, 71.2, 82.4),
    640: (63.7, 76.7, 86.3),
    832: (66.1, 78.9, 87.7),
    1024: (67.2, 79.6, 88.0),
    1152: (67.6, 79.8, 88.3),
    1312: (68.0, 80.1, 88.4),
}
_POSE_ERROR_DESCRIPTION = (
    "The error is the larger of the rotation error and the translation direction error (sign ignored); a failure counts"
    " as 90 degrees."
)


def _match_originals(pair: EvaluationPair, method: MatchingMethod) -> Correspondences:
    return method.match(pair.images)


@dataclass(frozen=True, kw_only=True)
class EvaluationProtocol:
    name: str
    parameters: dict[str, float]  # With the name, they identify stored results; see `cache_key`.
    description: str  # shown in reports
    auc_thresholds: Sequence[int]
    error_unit: str
    match: Callable[[Any, MatchingMethod], Correspondences] = _match_originals
    score: Callable[[Any, Correspondences], Scores]
    shuffles_matches: bool = False  # before scoring
    published_aucs: PublishedAucs = field(default_factory=dict)


def _make_published_aucs(
    wam: Sequence[float] | None, *, edm: Sequence[float], loftr: Sequence[float], lightglue: Sequence[float]
) -> PublishedAucs:
    """`wam` is None if the paper has no result at the requested size."""
    return ({"WAM": wam} if wam else {}) | {"EDM": edm, "LoFTR": loftr, "SuperPoint + LightGlue": lightglue}


def make_pose_protocol(ransac_threshold: float) -> EvaluationProtocol:
    """Relative pose on the original images, at `ransac_threshold` px."""

    def score_matches(pair: PosePair, matches: Correspondences) -> Scores:
        return {"error": score_pose(pair, matches.points0, matches.points1, ransac_threshold)}

    return EvaluationProtocol(
        name="pose",
        parameters={"threshold": ransac_threshold},
        description=(
            f"PoseLib estimates the relative pose from all matches, at {ransac_threshold:g} px."
            f" {_POSE_ERROR_DESCRIPTION}"
        ),
        auc_thresholds=AUC_THRESHOLDS_DEGREES,
        error_unit="degrees",
        score=score_matches,
    )


def make_homography_protocol(ransac_threshold: float) -> EvaluationProtocol:
    """A homography on the original images, at `ransac_threshold` px."""

    def score_matches(pair: HomographyPair, matches: Correspondences) -> Scores:
        size0 = read_metadata(pair.images[0]).size
        return {"error": score_homography(pair, matches.points0, matches.points1, size0, ransac_threshold)}

    return EvaluationProtocol(
        name="homography",
        parameters={"threshold": ransac_threshold},
        description=(
            f"OpenCV's RANSAC estimates the homography from all matches, at {ransac_threshold:g} px. The error is the"
            " mean over the first image's four corners, in original pixels."
        ),
        auc_thresholds=AUC_THRESHOLDS_PIXELS,
        error_unit="pixels",
        score=score_matches,
    )


def _make_published_pose_protocol(
    name: str, size_parameters: dict[str, float], size_description: str, epipolar_threshold: float
) -> EvaluationProtocol:
    def score_matches(pair: PosePair, matches: Correspondences) -> Scores:
        return {
            "error": score_pose(pair, matches.points0, matches.points1, _POSE_RANSAC_THRESHOLD),
            "precision": compute_epipolar_precision(pair, matches.points0, matches.points1, epipolar_threshold),
        }

    return EvaluationProtocol(
        name=name,
        parameters=size_parameters | {"threshold": _POSE_RANSAC_THRESHOLD},
        description=(
            f"{size_description}; PoseLib estimates the relative pose from the shuffled matches, at"
            f" {_POSE_RANSAC_THRESHOLD} px. {_POSE_ERROR_DESCRIPTION}"
        ),
        auc_thresholds=AUC_THRESHOLDS_DEGREES,
        error_unit="degrees",
        score=score_matches,
        shuffles_matches=True,
    )


def make_megadepth_protocol(long_side: int) -> EvaluationProtocol:
    """MegaDepth-1500. The method resizes the images, so it must be configured for `long_side` px."""
    protocol = _make_published_pose_protocol(
        "megadepth", {"long_side": long_side}, f"long side {long_side}", _MEGADEPTH_EPIPOLAR_THRESHOLD
    )
    published_aucs = _make_published_aucs(
        _MEGADEPTH_AUCS_BY_SIZE.get(long_side),
        edm=(64.5, 77.6, 86.8),
        loftr=(62.1, 75.6, 85.0),
        lightglue=(58.8, 73.6, 84.1),
    )
    return replace(protocol, published_aucs=published_aucs)


def make_scannet_protocol(long_side: int) -> EvaluationProtocol:
    """ScanNet-1500, resized to 4:3 with `long_side` px."""
    width, height = size = compute_reference_size(_SCANNET_SIZE, long_side / _SCANNET_SIZE[0])

    def match_pair(pair: PosePair, method: MatchingMethod) -> Correspondences:
        matches = method.match_resized([resize_bicubic(read_image(path).pixels, size) for path in pair.images], 0)
        calibrated_from_resized = make_reference_scale(size, _SCANNET_SIZE)
        return matches.transform(calibrated_from_resized, calibrated_from_resized)

    protocol = _make_published_pose_protocol(
        "scannet", {"width": width, "height": height}, f"{width}x{height}, unpadded", _SCANNET_EPIPOLAR_THRESHOLD
    )
    published_aucs = _make_published_aucs(
        (23.2, 41.2, 57.2) if size == _SCANNET_SIZE else None,
        edm=(22.7, 40.8, 56.9),
        loftr=(20.7, 37.7, 53.4),
        lightglue=(15.9, 32.2, 49.7),
    )
    return replace(protocol, match=match_pair, published_aucs=published_aucs)


def make_hpatches_protocol(short_side: int) -> EvaluationProtocol:
    """HPatches, resized to `short_side` px. The matches and the errors are in resized pixels."""

    def compute_resized_size(size: Size) -> Size:
        return compute_reference_size(size, short_side / min(size))

    def match_pair(pair: HomographyPair, method: MatchingMethod) -> Correspondences:
        originals = (read_image(path).pixels for path in pair.images)
        images = [resize_bicubic(pixels, compute_resized_size(get_size(pixels))) for pixels in originals]
        return method.match_resized(images, max(max(get_size(image)) for image in images))

    def score_matches(pair: HomographyPair, matches: Correspondences) -> Scores:
        sizes = [read_metadata(path).size for path in pair.images]
        scale0, scale1 = (make_reference_scale(compute_resized_size(size), size) for size in sizes)
        resized_pair = replace(pair, second_from_first=np.linalg.inv(scale1) @ pair.second_from_first @ scale0)
        selected, size0 = matches.sort_by_confidence()[:_HPATCHES_MAX_MATCH_COUNT], compute_resized_size(sizes[0])
        error = score_homography(resized_pair, selected.points0, selected.points1, size0, _HPATCHES_RANSAC_THRESHOLD)
        return {"error": error}

    return EvaluationProtocol(
        name="hpatches",
        parameters={
            "short_side": short_side,
            "match_count": _HPATCHES_MAX_MATCH_COUNT,
            "threshold": _HPATCHES_RANSAC_THRESHOLD,
        },
        description=(
            f"short side {short_side}; OpenCV's RANSAC estimates the homography from the {_HPATCHES_MAX_MATCH_COUNT}"
            f" most confident matches, at {_HPATCHES_RANSAC_THRESHOLD} px. The error is the mean over the first image's"
            " four corners, in resized pixels."
        ),
        auc_thresholds=AUC_THRESHOLDS_PIXELS,
        error_unit="pixels",
        match=match_pair,
        score=score_matches,
        published_aucs=_make_published_aucs(
            (68.5, 77.9, 86.4) if short_side == 480 else None,
            edm=(68.5, 78.1, 86.6),
            loftr=(65.9, 75.6, 84.6),
            lightglue=(54.2, 68.3, 81.5),
        ),
    )


def make_protocol(kind: DatasetKind, size: int, ransac_threshold: float | None = None) -> EvaluationProtocol:
    """A published protocol uses only `size`, and the others only `ransac_threshold`. Both are in px."""
    if kind.default_threshold is not None:
        factory = make_pose_protocol if kind.name == "pose" else make_homography_protocol
        return factory(ransac_threshold or kind.default_threshold)
    if kind.name == "megadepth":
        return make_megadepth_protocol(size)
    return make_scannet_protocol(size) if kind.name == "scannet" else make_hpatches_protocol(size)
