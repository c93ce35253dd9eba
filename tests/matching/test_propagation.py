"""Match propagation, on a facade of identical windows under a known homography."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import SHARED_DATA, make_texture, needs_shared
from wamcli.geometry import (
    compute_rotation_angle,
    is_inside,
    make_affine,
    make_pixel_grid,
    make_rotation,
    transform_points,
    warp_image,
)
from wamcli.io.images import read_image
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.propagation import has_region, propagate_matches
from wamcli.matching.stage_options import LocalAffineOptions, PropagationOptions

SIZE, CENTER, WINDOW = (480, 360), np.array([240.0, 180.0]), 40


def propagate(images, matches, seeds):
    return propagate_matches(images, matches, seeds, PropagationOptions(), LocalAffineOptions())


def make_facade(seed):
    """Equal windows, in a border that does not repeat."""
    pixels = make_texture(seed, *SIZE)
    pixels[60:300, 60:420] = np.tile(pixels[:WINDOW, :WINDOW], (6, 9, 1))
    return pixels


def make_homography(seed, scale):
    rng = np.random.default_rng(seed)
    truth = make_affine(scale * make_rotation(rng.uniform(-3, 3)) @ np.diag(rng.uniform(0.85, 1.15, 2)), CENTER, CENTER)
    return truth @ np.array([[1, 0, 0], [0, 1, 0], [*rng.uniform(-2e-4, 2e-4, 2), 1]])


def make_image_pair(pixels, truth, masks=(None, None)):
    other = (210 * (warp_image(pixels, truth, SIZE) / 255) ** 1.3).astype(np.uint8)
    return ImagePyramid(read_image(pixels), masks[0]), ImagePyramid(read_image(other), masks[1])


def make_matches_at(points, truth, shift=(0, 0), confidence=0.5):
    targets = transform_points(truth, points + shift)
    steps = np.stack([transform_points(truth, points + shift + step) - targets for step in np.eye(2)], 2)
    return Correspondences(points, targets, np.full(len(points), confidence), steps)


def compute_errors(matches, truth):
    return np.linalg.norm(transform_points(truth, matches.points0) - matches.points1, axis=1)


@pytest.mark.parametrize(("seed", "scale"), [(0, 1.0), (1, 0.6), (2, 1.5), (3, 0.8)])
def test_one_correct_seed_overrules_matches_one_period_off(seed, scale):
    truth = make_homography(seed, scale)
    shifted = make_matches_at(make_pixel_grid((100, 100), 8).reshape(-1, 2) + 130, truth, (WINDOW, 0), 0.9)
    seeds = Correspondences.concatenate([shifted, make_matches_at(CENTER[None] + 30, truth)])
    propagated = propagate(make_image_pair(make_facade(seed), truth), seeds, seeds)
    assert len(propagated) > 300
    assert (compute_errors(propagated, truth) > 3).mean() < 0.02
    assert np.median(compute_errors(propagated, truth)) < 0.25
    assert ((propagated.confidence >= 0) & (propagated.confidence <= 1)).all()


def test_correct_matches_are_kept_unchanged():
    truth = make_homography(0, 0.9)
    correct = make_matches_at(make_pixel_grid((160, 160), 8).reshape(-1, 2) + 100, truth)
    propagated = propagate(make_image_pair(make_facade(0), truth), correct, correct)
    assert np.array_equal(propagated.points1[: len(correct)], correct.points1)
    assert len(propagated) > len(correct) + 300


def test_outlier_does_not_propagate():
    images = tuple(ImagePyramid(read_image(make_texture(seed, *SIZE)), None) for seed in (1, 2))
    seeds = make_matches_at(make_pixel_grid((400, 300), 20).reshape(-1, 2) + 30, np.eye(3))
    assert len(propagate(images, Correspondences.empty(), seeds)) == 0
    assert not has_region(images, seeds, 8, PropagationOptions())
    assert has_region((images[0], images[0]), seeds, 500, PropagationOptions())


@needs_shared
def test_real_similar_skylines_are_rejected(matcher):
    collections = SHARED_DATA / "train" / "collections"
    matches = matcher.match(
        collections / "bhaktapur_durbar_square/022.webp", collections / "patan_durbar_square/012.webp"
    )
    assert not matches.inliers.any()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("scale", [0.7, 1.3])
def test_masked_pixels_get_no_matches(side, scale):
    truth, masks = make_homography(1, scale), [None, None]
    masks[side] = np.tile(np.arange(SIZE[0]) < 300, (SIZE[1], 1))
    seeds = make_matches_at(CENTER[None], truth)
    propagated = propagate(make_image_pair(make_facade(1), truth, masks), seeds, seeds)
    assert len(propagated) > 200
    assert is_inside((propagated.points0, propagated.points1)[side], (301, SIZE[1])).all()


@pytest.mark.parametrize("size", [(16, 16), (1600, 16), (17, 900)])
@pytest.mark.parametrize("blank", [False, True])
def test_propagation_on_tiny_thin_and_blank_images(size, blank):
    pixels = np.random.default_rng(0).integers(1 if blank else 256, size=size[::-1], dtype=np.uint8)
    seeds = make_matches_at(np.array([[0, 0], size, np.divide(size, 2)]).clip(0, np.subtract(size, 1)), np.eye(3))
    propagated = propagate((ImagePyramid(read_image(pixels), None),) * 2, seeds, seeds)
    assert len(propagated) == 3 if blank else len(propagated) >= 3
    assert compute_errors(propagated, np.eye(3)).max() < 0.1


@pytest.mark.parametrize("is_verified", [False, True])
def test_propagation_adds_inliers_but_never_verifies(matcher, is_verified):
    options = replace(
        matcher.options,
        network_size=192,
        overlap_passes=replace(matcher.options.overlap_passes, max_pass_count=0, target_inlier_count=10**6),
        plane_passes=None,
        verification=replace(matcher.options.verification, chance_inlier_count=35 if is_verified else 10**6),
    )
    truth = make_homography(2, 1.0)
    truth = make_affine(make_rotation(-compute_rotation_angle(truth[:2, :2])), CENTER, CENTER) @ truth
    images = make_image_pair(make_facade(2), truth)
    before, _ = matcher.with_options(replace(options, propagation=None)).match_images(images)
    after, estimate = matcher.with_options(options).match_images(images)
    assert (compute_errors(after, truth) < 1).sum() > (compute_errors(before, truth) < 1).sum() + 100
    assert (compute_errors(after, truth) < 1).mean() > 0.95
    assert len(estimate.inliers) == len(after)
    assert estimate.is_verified == is_verified
    assert estimate.inliers.any() == is_verified
    assert (compute_errors(after[estimate.inliers], truth) < 5).all()
