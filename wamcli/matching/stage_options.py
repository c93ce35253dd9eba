"""The thresholds of each matching stage. Those that a Numba kernel reads are named tuples.

Units:
- input px: a pixel of the network's input.
- sample: the spacing of a patch's samples, about one input px.
- unit: a pixel of an image reduced to a nominal side of 1000, or its own pixel if it is smaller.
- density: a number of matches divided by the network size in px.
- contrast: a value of `GrayPyramid`, on which 0.04 is about one gray level.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class AffineBounds(NamedTuple):
    """A plausible 2x2 local affine has its determinant in this range, and is not too anisotropic."""

    min_determinant: float
    max_determinant: float
    max_anisotropy: float  # the squared Frobenius norm over the determinant; 2 for a similarity


class LocalAffineOptions(NamedTuple):
    radius: float = 44.0  # input px, of a match's neighborhood
    fit_tolerance: float = 5.0  # input px
    support_tolerance: float = 6.5  # input px, for the neighbors of an aligned match
    min_neighbors: int = 3  # for a match that alignment will check
    min_confident_neighbors: int = 7  # for one that it will not, and in the view search
    bounds: AffineBounds = AffineBounds(min_determinant=0.12, max_determinant=8.0, max_anisotropy=4.5)


@dataclass(frozen=True, kw_only=True)
class AlignmentOptions:
    """What Lucas-Kanade alignment accepts."""

    min_correlation: float = 0.5
    max_elongation: float = 12.0  # the ratio of the position's principal variances; high on an edge
    max_standard_error: float = 0.4  # samples
    search_radius: int = 3  # samples; at most lucas_kanade.MAX_SEARCH_RADIUS
    min_contrast: float = 0.005
    min_area_ratio: float = 0.3  # of the aligned local affine to the initial one
    max_refined_error_ratio: float = 1.2  # A finer scale is kept unless its standard error is this much larger.


@dataclass(frozen=True, kw_only=True)
class PassOptions:
    """One pass: coarse matching, local affine filtering and alignment."""

    use_context: bool = False  # Run WovenMamba and AnchorCrossAttention.
    # For weights of the reference recipe: its coarse thresholds, and its fine stage for every unaligned match.
    use_reference_stages: bool = False
    local_affine: LocalAffineOptions = LocalAffineOptions()  # noqa: RUF009
    # A pose gains more from a few imprecise matches off the dominant plane than it loses by them.
    alignment: AlignmentOptions = AlignmentOptions(max_elongation=30.0, max_standard_error=0.6)
    align_at_full_resolution: bool = True
    target_aligned_density: float | None = None  # If a sparse subset reaches this, the others are not aligned.
    sparse_spacing: float = 12  # input px, of that subset


@dataclass(frozen=True, kw_only=True)
class ViewSearchOptions:
    """Affine view simulation. The score of a pair of views is its supported matches over the smaller view's side."""

    max_inlier_density: float  # The search runs if the first pass gives less.
    use_context: bool = False
    min_size: int = 512  # px; the network size is clamped to this range for the search
    max_size: int = 896
    good_score: float = 0.25
    max_rotation_inlier_density: float = 0.2  # Below this, and below good_score, all rotations are tried.
    min_rotation_advantage: float = 1.5  # Images are mostly upright, so a rotation must score this many times more.
    rotates_at_equal_scale_only: bool = False
    max_diagonal_aspect_ratio: float = 8  # A strip rotated by 45 degrees needs half this many times its area.


@dataclass(frozen=True, kw_only=True)
class OverlapPassOptions:
    """Further passes on the overlap, rectified to one scale, rotation and tilt."""

    max_pass_count: int
    target_inlier_count: int  # No further pass runs once a pair has these.
    min_seed_count: int = 10  # for the first such pass; the later ones need twice as many
    margin: float = 0.12  # around the seeds, as a ratio of their extent
    search_margin: float = 0.3  # around seeds from the search, which sees less of the overlap than a pass
    min_view_change: float = 0.1  # the distortion between a pass's views and the last one's
    replacement_ratio: float = 4  # A pass with this many times the matches of an unverified pair replaces them.
    clean_inlier_ratio: float = 0.85  # of the supported matches


@dataclass(frozen=True, kw_only=True)
class ContextRetryOptions:
    """Repeating the best pass with the context module, which is costly and helps few pairs, such as night ones."""

    max_inlier_density: float = 0.4
    min_inlier_gain: float = 1.5  # With less, further passes would only repeat the earlier ones.


@dataclass(frozen=True, kw_only=True)
class PlanePassOptions:
    """Passes on a plane that the other passes saw at a wrong scale or tilt."""

    max_pass_count: int
    size_ratio: float = 0.75  # of the network size
    # None runs if the pair has both this ratio of the target inlier count, and this inlier ratio.
    sufficient_target_ratio: float = 0.5
    sufficient_inlier_ratio: float = 0.7
    max_rectified_distortion: float = 0.3  # The network tolerates this much.
    max_affine_difference: float = 0.35  # the distortion between two matches of one plane
    max_drift_ratio: float = 0.25  # their position residual, over their distance
    max_candidate_count: int = 60


@dataclass(frozen=True, kw_only=True)
class FineStageOptions:
    """The network's fine stage, for the confident matches of a weak pair that did not align."""

    max_inlier_density: float = 0.8
    min_confidence: float = 0.1  # of the coarse match
    min_match_count: int = 20
    min_match_ratio: float = 0.3  # of those matches to the inliers


class RegionGrowthOptions(NamedTuple):
    """Stricter than the alignment of the network's matches, so that a wrong region stops growing."""

    candidate_radius: int = 2  # grid cells, to the corners that are tried next
    prediction_radius: int = 4  # grid cells, to the matches that predict them
    max_attempts: int = 2  # for each corner
    matches_between_attempts: int = 8
    search_radius: int = 2  # samples
    max_residual: float = 2.0  # samples, from the prediction
    max_standard_error: float = 0.5  # samples
    min_correlation: float = 0.52
    max_elongation: float = 15.0
    min_contrast: float = 0.008
    residual_cost: float = 0.1  # in correlation for each sample, in the priority queue
    distance_cost: float = 0.08  # in correlation for each grid cell
    bounds: AffineBounds = AffineBounds(min_determinant=0.03, max_determinant=40.0, max_anisotropy=5.0)


@dataclass(frozen=True, kw_only=True)
class PropagationOptions:
    """Match propagation. Distances are in samples."""

    growth: RegionGrowthOptions = RegionGrowthOptions()  # noqa: RUF009
    cell_side: float = 8  # of the grid, which has one corner in each cell
    min_corner_response: float = 1e-3
    max_source_scale: float = 0.85  # A region grows from image 1's corners if that image is this much smaller.
    coverage_radius: float = 7  # A region covers the points this near to its matches.
    prediction_radius: float = 16
    prediction_tolerance: float = 2.5
    max_drift_ratio: float = 0.15  # added to that tolerance, as a ratio of the distance
    min_spacing: float = 3  # between an added match and an existing one
    min_region_size: int = 8  # matches
    max_patch_count: int = 20_000  # for each pair
    chance_correlation: float = 0.38  # A region's score is the sum of its correlations above this.
    max_conflict_ratio: float = 0.5  # of a region's matches that stronger regions contradict
    final_alignment: AlignmentOptions = AlignmentOptions(
        min_correlation=0.4, max_elongation=30.0, max_standard_error=0.7, search_radius=0
    )


@dataclass(frozen=True, kw_only=True)
class OverlayOptions:
    """Detecting a caption, logo or watermark. Distances are pixels of copies with the nominal side `side`."""

    side: int = 320
    max_offset_ratio: float = 0.2  # between its positions in the two images, as a ratio of their sizes
    tolerance: float = 0.35
    text_line_tolerance: float = 3  # Text that is set at two sizes is not exactly a scaled copy.
    max_background_correlation: float = 0.06  # Unrelated images mostly stay under 0.04.


@dataclass(frozen=True, kw_only=True)
class EstimationOptions:
    """RANSAC for a homography and a fundamental matrix."""

    epipolar_threshold: float = 1.5  # units
    homography_threshold: float = 3.0  # units
    max_fundamental_iterations: int = 4000
    max_homography_iterations: int = 300
    max_fundamental_matches: int = 1200  # RANSAC sees a subsample of at most this size.
    max_homography_matches: int = 500
    min_match_count: int = 12
    min_planar_ratio: float = 0.9  # The homography is chosen if it has this ratio of the other's inliers.
    min_contrast: float = 0.02  # Without texture, the network matches by position alone.
    overlay: OverlayOptions = OverlayOptions()


@dataclass(frozen=True, kw_only=True)
class RefinementOptions:
    """The final fundamental matrix of a verified pair. It changes the inliers, and never the matches."""

    fit_threshold: float = 0.5  # units; inliers are then selected at `estimation.epipolar_threshold`.
    confidence: float = 0.9999
    max_iterations: int = 3000
    min_off_plane_ratio: float = 0.05  # of its inliers, for it to replace a homography
    min_inlier_ratio: float = 0.8  # of the former inliers; noisier matches defeat the tight fit.
    estimation: EstimationOptions = EstimationOptions()


@dataclass(frozen=True, kw_only=True)
class VerificationOptions:
    """Whether a geometry shows one scene. Its significance is its inlier count over that expected by chance."""

    # aligned: all the checks below. count: only a significance of 1. unaligned: that, and min_unaligned_inlier_ratio.
    method: Literal["aligned", "count", "unaligned"] = "aligned"
    estimation: EstimationOptions = EstimationOptions()
    # Unrelated images give a few dozen clustered inliers, and a model also fits a small ratio of pure noise.
    chance_inlier_count: int = 35
    chance_inlier_ratio: float = 0.15
    min_occupied_cells: int = 22  # of 400, in either image
    sufficient_inlier_ratio: float = 0.55  # Between different scenes, up to half of the matches fit some geometry.
    # Below that ratio, similar buildings pass on outlines and windows, but rarely by much.
    min_significance: float = 1.6
    single_check_significance: float = 2.0  # From here, either similar detail or a region is enough.
    sufficient_significance: float = 2.0  # From here, neither is needed.
    min_detail_match_count: int = 14
    min_detail_correlation: float = 0.3
    requires_region: bool = False  # Similar skylines agree in detail too, but do not propagate.
    min_region_size: int = 16
    propagation: PropagationOptions = PropagationOptions()
    min_fine_inlier_count: int = 150  # for a pair that only the fine stage's matches verify
    min_fine_aligned_count: int = 10
    min_unaligned_inlier_ratio: float = 0.3  # A quarter of the network's matches on noise fit some geometry.
    min_unaligned_contrast: float = 0.05  # On fainter noise it matches by position, which fits far better.
