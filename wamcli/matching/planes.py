"""Finding a plane of the scene that no pass has rectified."""

from collections.abc import Sequence

import numpy as np

from wamcli.geometry import compute_distortion, is_inside
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.stage_options import PlanePassOptions
from wamcli.matching.views import ViewPair


def _is_rectified(matches: Correspondences, views: ViewPair, max_distortion: float) -> np.ndarray:
    in_views = matches.transform(views[0].view_from_image, views[1].view_from_image)
    is_visible = is_inside(in_views.points0, views[0].size) & is_inside(in_views.points1, views[1].size)
    distortion = np.minimum(
        compute_distortion(in_views.local_affines), compute_distortion(in_views.swap().local_affines)
    )
    return is_visible & (distortion < max_distortion)


def select_unrectified_plane(
    matches: Correspondences, view_pairs: Sequence[ViewPair], options: PlanePassOptions
) -> Correspondences:
    """Return the most confident coplanar group among the matches that none of `view_pairs` rectifies.

    The network's outliers are mostly undistorted in the views that produced them, so distorted matches are informative.
    """
    is_rectified = [_is_rectified(matches, views, options.max_rectified_distortion) for views in view_pairs]
    matches = matches[~np.any(is_rectified, axis=0)]
    if not len(matches):
        return matches
    candidates = matches.sort_by_confidence()[:: -(-len(matches) // options.max_candidate_count)]
    inverses = candidates.swap().local_affines
    offsets = matches.points0 - candidates.points0[:, None]
    residuals = (matches.points1 - candidates.points1[:, None]) @ inverses.transpose(0, 2, 1) - offsets
    is_coplanar = np.linalg.norm(residuals, axis=2) <= options.max_drift_ratio * np.linalg.norm(offsets, axis=2) + 2
    is_coplanar &= compute_distortion(inverses[:, None] @ matches.local_affines) < options.max_affine_difference
    return matches[is_coplanar[(is_coplanar @ matches.confidence).argmax()]]
