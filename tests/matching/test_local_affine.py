import numpy as np
import pytest

from tests.matching.helpers import CENTER, make_exact_matches, make_random_affine
from wamcli.geometry import make_affine, make_rotation
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.local_affine import count_support, fit_local_affines
from wamcli.matching.stage_options import (
    LocalAffineOptions,
)


@pytest.mark.parametrize("seed", range(5))
def test_fit_keeps_inliers_and_drops_outliers(seed):
    rng = np.random.default_rng(seed)
    truth = make_random_affine(rng, 0.4, 1.3)
    exact = make_exact_matches(truth, 8)
    is_outlier = rng.random(len(exact)) < 0.4
    points1 = np.where(
        is_outlier[:, None], rng.uniform(0, 480, (len(exact), 2)), exact.points1 + rng.normal(0, 1, (len(exact), 2))
    )
    fitted, neighbors = fit_local_affines(
        Correspondences.from_points(exact.points0, points1, exact.confidence), LocalAffineOptions()
    )
    consistent = neighbors >= LocalAffineOptions().min_confident_neighbors
    assert consistent[~is_outlier].mean() > 0.97
    assert consistent[is_outlier].mean() < 0.01
    assert np.median(abs(fitted.local_affines[consistent] - truth[:2, :2])) < 0.02


def test_support_counts_agreeing_neighbors():
    matches = make_exact_matches(make_affine(2 * make_rotation(1), CENTER, CENTER), 16)
    middle = np.linalg.norm(matches.points0 - CENTER, axis=1).argmin()
    assert (
        count_support(matches, 1, LocalAffineOptions())[middle] == 20
        and count_support(matches, 0.5, LocalAffineOptions())[middle] == 4
    )
    matches.points1[middle] += 20
    assert count_support(matches, 1, LocalAffineOptions())[middle] == 0
