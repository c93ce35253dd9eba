"""Whether a pair's geometry is more than chance, or two similar buildings, could give."""

from dataclasses import replace

import numpy as np

from wamcli.matching.alignment import is_textured, select_supported
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.detail_similarity import compute_detail_correlation
from wamcli.matching.estimation import count_occupied_cells, estimate_two_view_geometry
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.propagation import has_region
from wamcli.matching.results import PairResult, Rejection, TwoViewEstimate
from wamcli.matching.stage_options import VerificationOptions


def compute_significance(inlier_count: int, match_count: int, options: VerificationOptions) -> float:
    """Return `inlier_count` over the count that chance gives among `match_count` valid matches."""
    return inlier_count / (options.chance_inlier_count + options.chance_inlier_ratio * match_count)


def _check_count(
    inliers: Correspondences, estimate: TwoViewEstimate, images: ImagePair, options: VerificationOptions
) -> Rejection | None:
    """Neighboring cells have correlated errors, so the inliers must also be spread over an image."""
    cell_count = max(
        count_occupied_cells(inliers.points0, images[0].size), count_occupied_cells(inliers.points1, images[1].size)
    )
    if compute_significance(len(inliers), int(estimate.valid_mask.sum()), options) < 1:
        return Rejection.TOO_FEW_INLIERS
    return Rejection.CLUSTERED if cell_count < options.min_occupied_cells else None


def _check_region(inliers: Correspondences, images: ImagePair, options: VerificationOptions) -> Rejection | None:
    return None if has_region(images, inliers, options.min_region_size, options.propagation) else Rejection.NO_REGION


def _check_aligned(
    inliers: Correspondences, estimate: TwoViewEstimate, images: ImagePair, options: VerificationOptions
) -> Rejection | None:
    """The less significant the inliers are, the more they must show of the two images' being one surface."""
    significance = compute_significance(len(inliers), int(estimate.valid_mask.sum()), options)
    has_high_inlier_ratio = len(inliers) >= options.sufficient_inlier_ratio * len(estimate.inliers)
    if significance >= options.sufficient_significance or has_high_inlier_ratio:
        return None
    if significance < options.min_significance:
        return Rejection.LOW_INLIER_RATIO
    detail_match_count = (compute_detail_correlation(images, inliers) > options.min_detail_correlation).sum()
    has_similar_detail = detail_match_count >= options.min_detail_match_count
    if significance >= options.single_check_significance:
        return None if has_similar_detail else _check_region(inliers, images, options)
    if not has_similar_detail:
        return Rejection.DIFFERENT_DETAIL
    return _check_region(inliers, images, options) if options.requires_region else None


def _check_unaligned(
    inliers: Correspondences, match_count: int, images: ImagePair, options: VerificationOptions
) -> Rejection | None:
    textured_count = is_textured(inliers, images, options.min_unaligned_contrast).sum()
    return None if textured_count >= options.min_unaligned_inlier_ratio * match_count else Rejection.LOW_INLIER_RATIO


def verify_matches(matches: Correspondences, images: ImagePair, options: VerificationOptions) -> TwoViewEstimate:
    """Estimate the geometry of `matches`, which are in pyramid pixels, and test it by `options.method`."""
    estimate = estimate_two_view_geometry(matches, images, options.estimation)
    inliers = matches[estimate.inliers & estimate.valid_mask]
    if options.method == "aligned":
        inliers = select_supported(inliers)
    rejection = estimate.rejection or _check_count(inliers, estimate, images, options)
    if not rejection and options.method == "aligned":
        rejection = _check_aligned(inliers, estimate, images, options)
    elif not rejection and options.method == "unaligned":
        rejection = _check_unaligned(inliers, len(matches), images, options)
    # A small cluster of chance matches also passes for an overlay, which is the cause only if it is significant.
    overlay_significance = compute_significance(estimate.overlay_match_count, len(matches), options)
    if rejection == Rejection.TOO_FEW_INLIERS and overlay_significance >= 1:
        rejection = Rejection.OVERLAY
    return estimate.reject(rejection) if rejection else estimate


def verify_by_count(matches: Correspondences, images: ImagePair, options: VerificationOptions) -> TwoViewEstimate:
    """The weakest test, for matches that have other support."""
    return verify_matches(matches, images, replace(options, method="count"))


def verify_fine_matches(
    aligned: PairResult, matches: Correspondences, images: ImagePair, options: VerificationOptions
) -> PairResult:
    """Verify `matches`, which are `aligned.matches` followed by those of the fine stage.

    Unaligned matches are weak evidence for one scene, so far more of them must be inliers, as they are at night.
    """
    estimate = verify_by_count(matches, images, options)
    if aligned.estimate.is_verified:
        return PairResult(matches, estimate) if estimate.is_verified else aligned
    if not estimate.is_verified:
        return PairResult(matches, estimate)
    min_inlier_count = max(options.min_fine_inlier_count, options.sufficient_inlier_ratio * len(matches))
    aligned_inliers = select_supported(aligned.matches[estimate.inliers[: len(aligned.matches)]])
    inlier_count = np.count_nonzero(estimate.inliers & estimate.valid_mask)
    if inlier_count < min_inlier_count or len(aligned_inliers) < options.min_fine_aligned_count:
        rejection = aligned.estimate.rejection
    else:
        rejection = _check_region(aligned_inliers, images, options) if options.requires_region else None
    return PairResult(matches, estimate.reject(rejection) if rejection else estimate)
