"""The thresholds of map building and of query localization. Units are as in `wamcli.sfm.options`."""

from dataclasses import dataclass

from wamcli.sfm.options import PointTransferOptions, SfmOptions


@dataclass(frozen=True, kw_only=True)
class TriangulationOptions:
    """Iteratively reweighted triangulation at known poses."""

    reprojection_tolerances: tuple[float, ...] = (30, 8, 3, 3)  # units, one for each iteration
    min_angle: float = 1.5  # degrees, between the rays of a point


@dataclass(frozen=True, kw_only=True)
class MapOptions:
    """All that a stored map depends on, besides the matcher and the reference model."""

    sfm: SfmOptions = SfmOptions()  # noqa: RUF009
    covisible_image_count: int = 20  # the length of each map image's ranking
    triangulation: TriangulationOptions = TriangulationOptions()


@dataclass(frozen=True, kw_only=True)
class LocalizationOptions:
    """Retrieval, 2D-3D correspondences and PnP for one query."""

    shortlist_size: int = 50  # map images, by global descriptor
    max_attempted_pair_count: int = 20
    target_verified_pair_count: int = 4
    point_transfer: PointTransferOptions = PointTransferOptions()  # noqa: RUF009
    aligned_tolerance: float = 3.0  # units, the inlier threshold of PnP on aligned points
    # With fewer aligned inliers, as at night, PnP runs again with the unaligned points too.
    target_aligned_inlier_count: int = 80
    unaligned_tolerance: float = 6.0  # units
    min_unaligned_inlier_gain: float = 2  # That pose is used if it has over this many times the inliers.
    min_inlier_count: int = 20
    min_inlier_ratio: float = 0.25
    min_occupied_cells: int = 10  # of 400, by the inliers
    wide_angle_grid_extent: float = 90  # degrees; in a panorama or fisheye, 400 cells cover a square of this side
    # A pose is attributed to a similar structure unless one of the next three ratios is reached.
    sufficient_coverage: float = 0.4  # cells with inliers, of those with matchable points of the matched map images
    sufficient_confirmation: float = 0.75  # of the inliers' further matchable observations, those that match too
    sufficient_precision: float = 0.5  # aligned points within `aligned_tolerance`, of all aligned points
    max_view_angle: float = 45  # degrees; an observation is matchable if its ray is this close to the query's


DEFAULT_MAP_OPTIONS = MapOptions()
DEFAULT_LOCALIZATION_OPTIONS = LocalizationOptions()
