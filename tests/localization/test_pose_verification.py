"""Telling a true pose from that of a similar structure, on exact matches of a facade."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.wide_angle_rendering import make_pose
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.image_records import ImageRecord
from wamcli.io.metadata import ImageMetadata
from wamcli.localization.options import LocalizationOptions
from wamcli.localization.point_map import PointMap
from wamcli.localization.pose_verification import PoseHypothesis, PoseVerifier, describe_weak_support
from wamcli.matching.correspondences import Correspondences
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.tracks import Observations

CAMERA = Camera("PINHOLE", (640, 480), (500, 500, 320, 240))
RECORD = ImageRecord("image.jpg", Path(), ImageMetadata(CAMERA.size, 1, b"", None, 1), None, "")
POINTS = np.random.default_rng(0).uniform([-2, -1.5, 5], [2, 1.5, 5.5], (2000, 3))
QUERY_POSE, OPTIONS = make_pose([0, 0.1, 0]), LocalizationOptions()


def observe_points(pose):
    camera_points = POINTS @ pose[:, :3].T + pose[:, 3]
    return Observations(np.arange(len(POINTS)), 500 * camera_points[:, :2] / camera_points[:, 2:] + [319.5, 239.5])


@pytest.fixture(scope="module")
def measure_support():
    """Return a function that measures the query's pose, if the points left of `max_x` match in some map images."""
    poses = np.array([make_pose([x, 0, 0]) for x in (-0.6, -0.2, 0.2, 0.6)])
    observations = list(map(observe_points, poses))
    model = SparseModel(list("abcd"), [CAMERA] * 4, poses, POINTS, [part.track_ids for part in observations])
    point_map = PointMap(model, observations, SimpleNamespace(records=[RECORD] * 4))

    def measure(max_x, matched_image_count, noise_px, attempted_image_count=4):
        is_matched = POINTS[:, 0] < max_x
        inliers = observe_points(QUERY_POSE)[is_matched]
        noise = np.random.default_rng(1).normal(0, noise_px, inliers.points.shape)
        pairs = dict.fromkeys(range(attempted_image_count), PairMatches(Correspondences.empty(), None))
        for image in range(matched_image_count):
            points = observations[image].points[is_matched], inliers.points
            pairs[image] = PairMatches(Correspondences.from_points(*points, np.ones(len(inliers))), None)
        aligned = Observations(inliers.track_ids, inliers.points + noise)
        return verifier.measure_support(PoseHypothesis(RECORD, CAMERA, QUERY_POSE, inliers), aligned, pairs)

    with closing(SubprocessRunner()) as colmap_runner:
        verifier = PoseVerifier(point_map, colmap_runner, OPTIONS)
        yield measure


def test_partial_unconfirmed_and_imprecise_pose_is_rejected_with_its_measurements(measure_support):
    support = measure_support(max_x=-1.2, matched_image_count=2, noise_px=4)
    assert (support.coverage, support.confirmation, support.precision) == pytest.approx((0.24, 0.33, 0.25), abs=0.06)
    failure = describe_weak_support(support, OPTIONS)
    assert "similar structure" in failure and "confirm 33 %" in failure


@pytest.mark.parametrize(
    ("max_x", "matched_image_count", "noise_px", "attempted_image_count"),
    [(2, 1, 4, 4), (-1.2, 4, 4, 4), (-1.2, 1, 0.5, 4), (-1.2, 1, 4, 1)],
    ids=["covered", "confirmed", "precise", "single_pair"],
)
def test_one_sufficient_measure_keeps_the_pose(
    measure_support, max_x, matched_image_count, noise_px, attempted_image_count
):
    support = measure_support(max_x, matched_image_count, noise_px, attempted_image_count)
    assert describe_weak_support(support, OPTIONS) is None
