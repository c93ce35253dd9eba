"""The geometry that is reported for a verified pair."""

from types import SimpleNamespace

import numpy as np
import pytest

from wamcli.matching.correspondences import Correspondences
from wamcli.matching.estimation import find_inliers, refine_estimate, run_ransac
from wamcli.matching.results import TwoViewEstimate
from wamcli.matching.stage_options import EstimationOptions, RefinementOptions


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("relief_count", "expected_kind"), [(0, "homography"), (70, "fundamental")])
def test_matches_off_a_dominant_plane_are_inliers(seed, relief_count, expected_kind):
    rng = np.random.default_rng(seed)
    points0 = rng.uniform(0, 800, (1000, 2))
    disparities = np.r_[rng.uniform(30, 60, relief_count), np.full(1000 - relief_count, 20)]
    points1 = rng.normal(points0 + disparities[:, None] * [0.8, 0.6], 0.2)
    points1[-50:] = rng.uniform(0, 800, (50, 2))
    matches = Correspondences.from_points(points0, points1, rng.random(1000))
    homography = run_ransac("homography", matches, EstimationOptions())
    estimate = TwoViewEstimate(
        homography, find_inliers(homography, matches, EstimationOptions()), np.ones(1000, bool), None
    )
    refined = refine_estimate(matches, estimate, [SimpleNamespace(size=(800, 800))] * 2, RefinementOptions())
    assert refined.geometry.kind == expected_kind
    assert refined.inliers[:950].all() and refined.inliers[950:].sum() < 4
