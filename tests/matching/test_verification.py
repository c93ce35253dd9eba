import numpy as np
import pytest

from tests.helpers import make_texture
from tests.matching.helpers import CENTER, SIZE
from wamcli.geometry import make_affine, make_pixel_grid, make_rotation, transform_points, warp_image
from wamcli.io.images import read_image
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.options import PRESETS
from wamcli.matching.results import PairResult, Rejection, TwoViewEstimate
from wamcli.matching.stage_options import (
    VerificationOptions,
)
from wamcli.matching.verification import verify_by_count, verify_fine_matches, verify_matches

STRICT_OPTIONS = PRESETS["balanced"].verification


def make_noise_images(size):
    return (
        ImagePyramid(read_image(np.random.default_rng(0).integers(256, size=size[::-1], dtype=np.uint8)), None),
    ) * 2


@pytest.mark.parametrize(("relief", "kind"), [(0, "homography"), (1, "fundamental")])
@pytest.mark.parametrize("scale", [1, 3])
def test_verification_selects_geometry_and_inliers(relief, kind, scale):
    rng = np.random.default_rng(0)
    points0 = rng.uniform(0, 1000, (600, 2))
    points1 = 0.9 * points0 + np.c_[30 + relief * rng.uniform(0, 80, 600), np.zeros(600)] + rng.normal(0, 0.3, (600, 2))
    points1[400:] = rng.uniform(0, 1000, (200, 2))
    estimate = verify_matches(
        Correspondences.from_points(scale * points0, scale * points1, rng.random(600)),
        make_noise_images((1000 * scale,) * 2),
        VerificationOptions(),
    )
    assert estimate.is_verified
    assert estimate.geometry.kind == kind
    assert estimate.inliers[:400].mean() > 0.99
    assert estimate.inliers[400:].mean() < 0.03


@pytest.mark.parametrize("count", [0, 7, 40, 400, 6000])
def test_random_matches_are_rejected(count):
    rng = np.random.default_rng(count)
    points0, points1 = rng.uniform(0, 480, (2, count, 2))
    matches = Correspondences.from_points(points0, points1, rng.random(count))
    assert not verify_by_count(matches, make_noise_images(SIZE), VerificationOptions()).is_verified


def test_clustered_matches_are_rejected():
    rng = np.random.default_rng(0)
    points0, points1 = rng.uniform(40, 440, (2, 12, 1, 2)) + rng.uniform(-12, 12, (12, 30, 2))
    matches = Correspondences.from_points(points0.reshape(-1, 2), points1.reshape(-1, 2), rng.random(360))
    assert verify_by_count(matches, make_noise_images(SIZE), VerificationOptions()).rejection == Rejection.CLUSTERED


@pytest.mark.parametrize(
    ("wall_seed", "spacing", "rejection"),
    [(0, 40, None), (1, 40, Rejection.DIFFERENT_DETAIL), (0, 50, Rejection.LOW_INLIER_RATIO)],
)
def test_similar_windows_need_similar_detail_and_significance(wall_seed, spacing, rejection):
    corners = make_pixel_grid((500, 400), spacing).reshape(-1, 2) + 60
    windows = np.zeros((*SIZE[::-1], 1), np.uint8)
    for x, y in corners.astype(int):
        windows[y : y + 20, x : x + 20] = 150
    first, second = (make_texture(seed, *SIZE) // 4 + windows for seed in (0, wall_seed))
    truth = make_affine(make_rotation(0.2), CENTER, CENTER)
    images = tuple(ImagePyramid(read_image(pixels), None) for pixels in (first, warp_image(second, truth, SIZE)))
    affines = np.tile(truth[:2, :2], (len(corners), 1, 1))
    outliers = Correspondences.from_points(*np.random.default_rng(0).uniform(0, 480, (2, 120, 2)), np.zeros(120))
    matches = Correspondences(corners, transform_points(truth, corners), np.ones(len(corners)), affines)
    estimate = verify_matches(Correspondences.concatenate([matches, outliers]), images, VerificationOptions())
    assert estimate.inliers.sum() > 70 and estimate.rejection == rejection


def make_wall_matches(seed, outliers):
    """200 matches that estimate one affine, then outliers; and two images, which show one wall if `seed` is 0."""
    truth = make_affine(make_rotation(0.2), CENTER, CENTER)
    points = make_pixel_grid((500, 250), 25).reshape(-1, 2) + np.array([70, 110])
    pixel_arrays = make_texture(0, *SIZE), warp_image(make_texture(seed, *SIZE), truth, SIZE)
    matches = Correspondences(
        points, transform_points(truth, points), np.ones(200), np.tile(truth[:2, :2], (200, 1, 1))
    )
    wrong = Correspondences.from_points(*np.random.default_rng(0).uniform(0, 480, (2, outliers, 2)), np.zeros(outliers))
    return Correspondences.concatenate([matches, wrong]), tuple(
        ImagePyramid(read_image(pixels), None) for pixels in pixel_arrays
    )


@pytest.mark.parametrize(("seed", "is_verified"), [(0, True), (1, False)])
def test_strict_options_need_detail_or_region_at_significance_2(seed, is_verified):
    matches, images = make_wall_matches(seed, 180)
    assert verify_matches(matches, images, VerificationOptions()).is_verified
    assert verify_matches(matches, images, STRICT_OPTIONS).is_verified == is_verified


@pytest.mark.parametrize(("outliers", "is_verified"), [(270, True), (350, False)])
def test_strict_options_need_higher_significance(outliers, is_verified):
    matches, images = make_wall_matches(0, outliers)
    assert verify_matches(matches, images, VerificationOptions()).is_verified
    assert verify_matches(matches, images, STRICT_OPTIONS).is_verified == is_verified


@pytest.mark.parametrize(("seed", "is_verified"), [(0, True), (1, False)])
def test_fine_matches_verify_only_with_region(seed, is_verified):
    matches, images = make_wall_matches(seed, 50)
    arguments = PairResult(matches[:20], TwoViewEstimate.empty(20, Rejection.TOO_FEW_INLIERS)), matches, images
    assert verify_fine_matches(*arguments, VerificationOptions()).estimate.is_verified
    assert verify_fine_matches(*arguments, STRICT_OPTIONS).estimate.is_verified == is_verified
