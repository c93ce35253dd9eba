"""The default weights and the whole pipeline, against geometry whose answer is known."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import cv2
import numpy as np
import pytest
from skimage import data

from tests.helpers import compute_residuals, make_texture
from wamcli import InputError, Matcher
from wamcli.geometry import (
    get_size,
    make_affine,
    make_resize_transform,
    make_rotation,
    sample_nearest,
    transform_points,
    warp_image,
)
from wamcli.matching.alignment import align_matches
from wamcli.matching.estimation import compute_sampson_residual
from wamcli.matching.results import Rejection
from wamcli.matching.stage_options import FineStageOptions, PassOptions


@pytest.mark.parametrize(("preset", "median"), [("fast", 0.3), ("balanced", 0.3), ("best", 0.3), ("paper", 1.0)])
def test_stereo_pair_against_true_disparity(stereo, preset, median):
    left, right, disparity = stereo
    matches = Matcher(preset=preset).match(left, right)
    assert matches.geometry.kind == "fundamental"
    points0, points1 = matches.keypoints0[matches.inliers], matches.keypoints1[matches.inliers]
    errors = np.hypot(points0[:, 0] - sample_nearest(disparity, points0) - points1[:, 0], points0[:, 1] - points1[:, 1])
    errors = errors[np.isfinite(errors)]
    assert len(errors) > 700
    assert np.median(errors) < median
    assert (errors < 3).mean() > 0.88
    assert np.median(abs(compute_sampson_residual(matches.geometry.matrix, points0, points1))) < median


@pytest.mark.parametrize("factor", [1.37, 3, 8])
def test_match_with_enlarged_copy_has_no_offset(matcher, stereo, factor):
    large = cv2.resize(stereo[0], np.multiply(get_size(stereo[0]), factor).astype(int), interpolation=cv2.INTER_CUBIC)
    matches, truth = matcher.match(large, stereo[0]), make_resize_transform(get_size(large), get_size(stereo[0]))
    assert matches.geometry.kind == "homography"
    assert matches.inliers.sum() > 1000
    assert abs(compute_residuals(matches, truth).mean(0)).max() * factor < 0.1
    np.testing.assert_allclose(
        transform_points(matches.geometry.matrix, np.zeros(2)), transform_points(truth, np.zeros(2)), atol=0.2
    )


@pytest.mark.parametrize(("degrees", "scale"), [(45, 1), (180, 1), (0, 4), (0, 0.25), (100, 0.25), (-135, 4), (255, 2)])
def test_match_at_any_rotation_and_scale(matcher, stereo, degrees, scale):
    image = stereo[0]
    center = np.array(get_size(image)) / 2
    truth = make_affine(scale * make_rotation(np.radians(degrees)), center, center)
    errors = compute_residuals(matcher.match(image, warp_image(image, truth, get_size(image))), truth)
    assert (np.linalg.norm(errors, axis=1) < 3).sum() >= 100
    assert abs(errors.mean(0)).max() < 0.1


def test_match_of_inverted_facade_is_not_upright(matcher):
    facade, window = make_texture(0, 640, 480), make_texture(1)[:64, :44]
    for y, x in np.ndindex(2, 7):
        facade[40 + 110 * y :, 30 + 83 * x :][:64, :44] = window // 2 + window[::-1, ::-1] // 2
    matches = matcher.match(facade, np.ascontiguousarray(facade[::-1, ::-1]))
    offsets = matches.keypoints0 + matches.keypoints1 - np.subtract(get_size(facade), 1)
    assert matches.inliers.sum() > 500 and np.quantile(abs(offsets[matches.inliers]), 0.95) < 1


@pytest.mark.parametrize("preset", ["balanced", "paper"])
def test_masked_pixels_have_no_matches(stereo, preset):
    left, right, _ = stereo
    mask0, mask1 = np.ones((2, *left.shape[:2]), np.uint8)
    mask0[:, :301], mask1[333:] = 0, 0
    matcher = Matcher(preset=preset, size=512)
    matches = matcher.match(left, right, mask0, mask1)
    assert matches.inliers.sum() > 200
    assert sample_nearest(mask0, matches.keypoints0).all()
    assert sample_nearest(mask1, matches.keypoints1).all()
    assert len(matcher.match(left, right, mask1=0 * mask1)) == 0


@pytest.mark.parametrize("size", [(150, 150), (6000, 150), (150, 3000)])
def test_thumbnails_and_strips(matcher, size):
    pixels = make_texture(3, size[0] + 9, size[1] + 5)
    matches = matcher.match(pixels[5:, 9:], pixels[:-5, :-9, 1])
    assert matches.inliers.sum() > 150
    assert abs(compute_residuals(matches, make_affine(np.eye(2), np.zeros(2), np.array([9, 5]))).mean(0)).max() < 0.1


@pytest.mark.parametrize("preset", ["fast", "balanced", "paper"])
def test_blank_tiny_and_unrelated_images_are_not_verified(stereo, preset):
    blank = np.full((300, 400), 200, np.uint8)
    matcher = Matcher(preset=preset, size=448)
    for first, second in [
        (blank, blank),
        (blank, blank // 3),
        *(np.random.default_rng(noise).normal(blank, noise, (2, 300, 400)).astype(np.uint8) for noise in (2, 3)),
        (ramp := np.tile(np.linspace(60, 220, 400).astype(np.uint8), (300, 1)), ramp // 2),
        (blank[:1, :1], stereo[0]),
        (blank[:17], stereo[0]),
        (stereo[0], data.astronaut()),
        (data.camera(), data.coffee()),
        (make_texture(0), make_texture(1)),
    ]:
        matches = matcher.match(first, second)
        assert matches.geometry is None and matches.rejection
        assert not matches.inliers.any()
        assert matches.keypoints0.shape == matches.keypoints1.shape == (len(matches), 2)


def add_caption(pixels):
    stamped = cv2.resize(pixels, (600, 400), interpolation=cv2.INTER_AREA)
    stamped[350:] = 0
    return cv2.putText(stamped, "Summer 2019, by Jo Fernandez", (10, 388), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (255,) * 3, 2)


def test_shared_caption_is_rejected(matcher, stereo):
    unrelated = matcher.match(add_caption(data.astronaut()), add_caption(data.coffee()))
    assert len(unrelated) > 100
    assert unrelated.geometry is None and unrelated.rejection == Rejection.OVERLAY.value
    assert matcher.match(add_caption(stereo[0]), add_caption(stereo[1])).geometry.kind == "fundamental"
    on_blank = add_caption(np.zeros((9, 9, 3), np.uint8))
    assert matcher.match(on_blank, on_blank).geometry.kind == "homography"


def test_caption_at_two_sizes_is_rejected(matcher):
    def add_scaled_caption(pixels, width):
        pixels = cv2.resize(pixels, (width, 2 * width // 3), interpolation=cv2.INTER_AREA)
        pixels[-width // 12 :] = 0
        text, at = "Holiday 2019 - image by J. Fernandez, www.example.org", (10, len(pixels) - width // 40)
        return cv2.putText(pixels, text, at, cv2.FONT_HERSHEY_SIMPLEX, width / 920, (255,) * 3, 2, cv2.LINE_AA)

    unrelated = matcher.match(add_scaled_caption(data.astronaut(), 512), add_scaled_caption(data.coffee(), 640))
    assert len(unrelated) > 100 and unrelated.geometry is None


def test_fine_stage_refines_confident_unaligned_matches(matcher, monkeypatch):
    def align_left_side(images, matches, *arguments):
        kept = np.flatnonzero(matches.points0[:, 0] < 90)
        aligned, indices = align_matches(images, matches[kept], *arguments)
        return aligned, kept[indices]

    monkeypatch.setattr("wamcli.matching.single_pass.align_matches", align_left_side)
    matcher = matcher.with_options(replace(matcher.options, fine_stage=FineStageOptions(max_inlier_density=9)))
    matches = matcher.match(make_texture(0)[5:, 9:], make_texture(0)[:-5, :-9])
    right = matches.inliers & (matches.keypoints0[:, 0] > 120)
    assert right.sum() > 200 and np.median(abs(matches.keypoints1 - matches.keypoints0 - [9, 5])[right]) < 0.7


def test_balanced_runs_context_module_only_for_weak_pair(matcher, stereo):
    for images, expected in ((stereo[:2], 0), ((make_texture(0), make_texture(1)), 1)):
        with patch.object(
            matcher.engine.network, "apply_context", wraps=matcher.engine.network.apply_context
        ) as apply_context:
            matcher.match(*images)
        assert apply_context.call_count == expected


def test_context_retry_is_followed_by_overlap_pass(monkeypatch):
    matcher, calls = Matcher(), []
    match = matcher.engine.match

    def match_only_after_context(first, second, filter, context, use_reference_thresholds):
        coarse = match(first, second, filter, context, use_reference_thresholds)
        if context or "context" in calls:
            calls.append("context" if context else "encoder")
            return coarse
        return replace(
            coarse, cell_matches=coarse.cell_matches[:0], interpolated_points1=coarse.interpolated_points1[:0]
        )

    monkeypatch.setattr(matcher.engine, "match", match_only_after_context)
    overlap_passes = replace(matcher.options.overlap_passes, target_inlier_count=10_000)
    matcher = matcher.with_options(replace(matcher.options, overlap_passes=overlap_passes, plane_passes=None))
    pixels, truth = make_texture(0), make_affine(1.3 * np.eye(2), np.zeros(2), np.zeros(2))
    errors = compute_residuals(matcher.match(pixels, warp_image(pixels, truth, get_size(pixels))), truth)
    assert calls[:2] == ["context", "encoder"]
    assert len(errors) > 300 and abs(errors.mean(0)).max() < 0.1


def test_match_is_deterministic(matcher, stereo):
    first, second = (matcher.match(*stereo[:2]) for _ in range(2))
    assert np.array_equal(first.keypoints1, second.keypoints1)
    assert np.array_equal(first.inliers, second.inliers)


def test_reference_weights_keep_all_reference_matches(checkpoint):
    pixels = make_texture(4, 264, 264)
    images = pixels[8:, 8:], pixels[:-8, :-8]
    paper, balanced = (Matcher(checkpoint, preset, size=256).match(*images) for preset in ("paper", "balanced"))
    assert len(paper) > 100
    nearest = np.linalg.norm(paper.keypoints0[:, None] - balanced.keypoints0, axis=2).min(1)
    assert (nearest < 12).all()
    assert len(balanced) >= len(paper)


@pytest.mark.parametrize(
    "setting", [{"preset": "quick"}, {"filter": "all"}, {"size": 8}, {"device": "tpu"}, {"weights": "x"}]
)
def test_invalid_argument_is_named(setting):
    with pytest.raises(InputError, match=str(*setting.values())):
        Matcher(**setting)


def test_similar_skylines_are_rejected(matcher):
    """Two silhouettes that differ by a few pixels, in front of a blank sky and filled with different textures."""
    rng, images = np.random.default_rng(0), []
    heights = rng.integers(30, 150, 8)
    for seed in (0, 1):
        is_sky = np.arange(300)[:, None, None] < np.repeat(heights + rng.integers(-4, 5, 8), 50)[:, None]
        images.append(np.where(is_sky, 235, make_texture(seed, 400, 300) // 2))
    matches = matcher.match(images[0][:, 15:], images[1][:, :-15])
    assert len(matches) > 50 and matches.geometry is None and not matches.inliers.any()


def test_tiny_image_is_rejected_with_its_reason(matcher):
    assert matcher.match(make_texture(0)[:15], make_texture(0)).rejection == Rejection.IMAGE_TOO_SMALL.value


def test_cache_key_depends_on_every_option(matcher):
    alignment = replace(matcher.options.each_pass.alignment, min_correlation=0.51)
    changed = replace(matcher.options, each_pass=PassOptions(alignment=alignment))
    assert matcher.with_options(changed).compute_cache_key() != matcher.compute_cache_key()
    assert Matcher(device="cpu").compute_cache_key() == matcher.compute_cache_key()


def test_only_configure_process_changes_the_process():
    script = """
import ctypes, os, torch, wamcli
looked_up, get_function = [], ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: looked_up.append(name) or get_function(library, name)
def get_state():
    names = [name for name in os.environ if "CAPACITY" in name or "OMP" in name]
    return names, "mallopt" in looked_up, torch.get_num_threads()
initial_state = get_state()
wamcli.Matcher(device="cpu")
assert get_state() == initial_state
wamcli.configure_process()
assert get_state() != initial_state
"""
    environment = {name: value for name, value in os.environ.items() if "CAPACITY" not in name}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
