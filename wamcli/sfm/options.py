"""The thresholds of each stage between a scene's images and its tracks. The keys of stored results hash them.

Units:
- unit: a pixel of an image reduced to a nominal side of 1000, or its own pixel if it is smaller.
- side ratio: a distance divided by the image's nominal side.
- match count: the number of control points of a pair, which is 0 if the pair was not verified.
"""

import json
from dataclasses import astuple, dataclass
from typing import Any

from wamcli.io.files import compute_digest
from wamcli.matching.stage_options import AlignmentOptions, EstimationOptions, LocalAffineOptions


def compute_options_digest(*options: Any) -> str:
    """Return a digest of the values of these options records, which does not depend on their field names."""
    return compute_digest(json.dumps([astuple(record) for record in options]).encode())


@dataclass(frozen=True, kw_only=True)
class StaticRegionOptions:
    """Regions that keep their position in the images of one size, while the rest moves."""

    side: int = 640  # px, the nominal side at which images are compared
    window_side: int = 9  # px at that size, of the correlation
    min_contrast: float = 1.5  # gray levels, the root mean square of the bandpass image in a window
    min_isotropy: float = 0.6  # of a corner's gradients: 0 on a straight edge, 1 without a dominant direction
    reference_count: int = 9  # the images, spread over the capture, with which each image is compared
    min_static_correlation: float = 0.8
    max_moving_correlation: float = 0.3
    min_moving_ratio: float = 0.02  # of the textured pixels, for a reference to vote
    min_vote_ratio: float = 0.4  # An object on a turntable hides part of the background in many references.
    min_corner_pixel_count: int = 200  # in a connected region
    min_image_ratio: float = 0.75  # of the references, which must have a static region
    # A distant skyline can be static too, but is consistent with the motion of the rest. These pairs test that.
    probe_count: int = 3  # for each offset
    probe_offsets: tuple[int, ...] = (1, 4)  # frames
    probe_radius: float = 0.1  # side ratio, within which a match predicts the motion of a static pixel
    probe_quantile: float = 0.8
    max_probe_residual: float = 0.5  # units, at that quantile
    # Between images that have static regions, tracks are tested too.
    motion_quantile: float = 0.9
    min_motion: float = 5.0  # units, at that quantile of a pair's displacements
    max_static_motion: float = 0.5  # units


@dataclass(frozen=True, kw_only=True)
class RetrievalOptions:
    """A shortlist by VLAD descriptors, reranked by matching low-resolution features."""

    feature_side: int = 320  # px, the nominal side of the network's input
    centroid_count: int = 64
    whitened_dimension: int = 64
    max_vocabulary_images: int = 200
    vocabulary_samples_per_image: int = 150
    kmeans_iterations: int = 12
    shortlist_size: int = 30  # images, for each image of the scene
    inverse_temperature: float = 25.0  # of the softmax over cosine similarities
    local_affine: LocalAffineOptions = LocalAffineOptions()  # noqa: RUF009


@dataclass(frozen=True, kw_only=True)
class ViewGraphOptions:
    """Which pairs are matched, and which verified pairs are kept. A rank is an index into an image's ranking."""

    initial_neighbor_count: int = 4  # for each image; other images select it too
    sequential_offsets: tuple[int, ...] = (1, 2, 4)  # frames
    min_strong_match_count: int = 150
    target_strong_edge_count: int = 3  # An image with fewer is poorly connected, and tries further pairs.
    max_expansion_rank: int = 10  # for those pairs
    bridge_round_count: int = 4
    bridges_per_round: int = 3  # for each component of several images
    loop_round_count: int = 3
    max_loop_rank: int = 15
    max_local_hops: int = 3  # An edge between images that are further apart in the graph closes a loop.
    min_loop_match_ratio: float = 0.2  # of the best edge of the image whose best edge is weaker


@dataclass(frozen=True, kw_only=True)
class OutlierComponentOptions:
    """Detecting small groups of matches that disagree with the rest. Tolerances are side ratios."""

    neighbor_count: int = 12
    neighbor_tolerance: float = 0.01  # between two matches of one component
    neighbor_drift_ratio: float = 0.5  # added to that tolerance, as a ratio of their distance
    min_dominant_ratio: float = 0.4  # of the largest component's size
    outlier_tolerance: float = 0.03  # between a match and the nearest one of a dominant component
    outlier_drift_ratio: float = 0.5


@dataclass(frozen=True, kw_only=True)
class PairMatchOptions:
    """Reducing a verified pair's matches to control points."""

    cells_per_side: int = 90  # of the grid in each image, which keeps one control point in each cell
    min_determinant: float = 1e-3  # of a local affine
    # Matches that lens distortion displaces from their epipolar lines are kept too.
    min_inlier_ratio: float = 0.5  # Below this, a smooth group of outliers is more often a repeated window.
    max_distortion_residual: float = 7.5  # units
    distortion_candidate_threshold: int = 50  # It takes more matches than this within that residual.
    distortion_neighbor_count: int = 12
    distortion_quantile: float = 0.75  # of the differences between a match's residual and its neighbors'
    max_residual_difference: float = 0.75  # units, at that quantile
    outlier_components: OutlierComponentOptions = OutlierComponentOptions()


@dataclass(frozen=True, kw_only=True)
class PointTransferOptions:
    """Predicting a point's position in another image from the control points of the pair."""

    search_radius: float = 0.04  # side ratio, to the nearest control point
    unaligned_search_radius: float = 0.01  # side ratio, for a prediction that alignment will not refine
    unaligned_neighbor_count: int = 4  # Such a prediction is the median over this many control points.
    alignment: AlignmentOptions = AlignmentOptions()  # noqa: RUF009


@dataclass(frozen=True, kw_only=True)
class TrackBuildingOptions:
    """Growing tracks from the corners of one image, the seeds, through the view graph."""

    max_seed_count: int = 2000  # for each image
    detection_side: int = 1000  # px, the nominal side at which corners are detected
    seeds_per_side: int = 130  # Sets the minimum distance between seeds, and from existing observations.
    min_corner_quality: float = 1e-4  # as a ratio of the strongest corner's response
    seed_search_radius: float = 0.02  # side ratio; a seed needs a control point this near
    border: float = 3  # units, without observations
    min_batch_size: int = 6  # Growth stops when no image has this many predictions.
    alignment: AlignmentOptions = AlignmentOptions(min_correlation=0.62, search_radius=2)  # noqa: RUF009
    max_predicted_tilt: float = 2.4  # the ratio of the singular values of the local affine from the seed's image
    max_tilt: float = 2.0  # after alignment; beyond it, relief makes patches disagree on the point
    max_standard_error: float = 0.3  # units
    max_epipolar_residual: float = 1.0  # units
    min_observation_count: int = 100  # An image with fewer receives unaligned observations from its neighbors.
    max_unaligned_source_count: int = 4  # of those neighbors
    target_long_track_count: int = 300  # A pair with this many tracks of 3 or more views drops two-view tracks.
    point_transfer: PointTransferOptions = PointTransferOptions()


@dataclass(frozen=True, kw_only=True)
class DoppelgangerOptions:
    """An edge's completeness is the ratio of the matchable points in its images' overlap that it matches."""

    radius: float = 0.02  # side ratio, within which a point is near another
    min_completeness: float = 0.7
    min_confident_completeness: float = 0.5
    min_confidence: float = 0.5  # the median of the edge's matches, for that lower threshold
    max_hops: int = 2  # Between images that are this close in the graph, a wide baseline explains an incomplete edge.
    min_cluster_size: int = 3  # Fewer images are too little evidence for a structure of their own.


@dataclass(frozen=True, kw_only=True)
class TwoViewOptions:
    """Selecting and verifying the pairs of a COLMAP database."""

    min_shared_track_count: int = 15  # COLMAP's mappers ignore smaller pairs.
    max_pairs_per_image: int = 40  # selected by each image, so that the database grows linearly with the images
    threshold_factor: float = 2.5  # times the epipolar threshold: near COLMAP's 4 px, which allows for lens distortion
    min_planar_ratio: float = 0.8  # of the homography's inliers to the fundamental matrix's, as in COLMAP
    min_calibrated_ratio: float = 0.95  # of the essential matrix's inliers to the fundamental matrix's, as in COLMAP
    max_sample_count: int = 150  # the matches of a pair that calibration and the model check use
    estimation: EstimationOptions = EstimationOptions(  # noqa: RUF009
        max_fundamental_iterations=200,
        max_homography_iterations=20,
        max_fundamental_matches=150,
        max_homography_matches=150,
    )


@dataclass(frozen=True, kw_only=True)
class SfmOptions:
    """The stages that a scene's tracks depend on."""

    retrieval: RetrievalOptions = RetrievalOptions()
    view_graph: ViewGraphOptions = ViewGraphOptions()
    pair_matches: PairMatchOptions = PairMatchOptions()
    track_building: TrackBuildingOptions = TrackBuildingOptions()


DEFAULT_SFM_OPTIONS = SfmOptions()
