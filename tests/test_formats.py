"""Files that an earlier release wrote still open; see tests/formats/README.md."""

import json
import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import FAST_ARGUMENTS
from tests.rendering import intersect_room, make_camera
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.evaluation.runner import read_result_rows
from wamcli.io.image_records import read_image_record
from wamcli.localization.datasets import load_reference_model
from wamcli.localization.point_map import has_unlabeled_map_of, read_map
from wamcli.network.checkpoint import load_weights
from wamcli.sfm.options import RetrievalOptions
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.retrieval_features import RetrievalFeatures
from wamcli.sfm.store import MatchStore
from wamcli.training.labels import load_labels

CAMERAS = [make_camera(degrees, (160, 120)) for degrees in (-15, -5, 5, 15)]


@pytest.fixture
def v1(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "formats" / "v1", tmp_path / "v1")
    for path in list(directory.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    return directory


def compute_median_transfer_error(points0, points1):
    expected = CAMERAS[1].project(intersect_room(CAMERAS[0], points0)[0])[0]
    return np.median(np.linalg.norm(expected - points1, axis=1))


def test_match_file_has_the_documented_arrays(v1):
    with np.load(v1 / "matches.npz") as stored:
        assert (stored["version"], stored["inliers"].sum(), stored["size0"].tolist()) == (1, 367, [160, 120])
        assert compute_median_transfer_error(stored["keypoints0"], stored["keypoints1"]) < 0.2


def test_weights_load_with_their_values_and_settings(v1):
    network, settings = load_weights(v1 / "training/run.safetensors")
    assert (settings.pairs_seen, settings.coarse_threshold, settings.encoder_matches) == (3, 0.02, True)
    for index, parameter in enumerate(network.parameters()):
        np.testing.assert_allclose(parameter.detach(), (index + 1) / 1024, rtol=2e-3)


def test_labels_load_with_their_poses(v1):
    labels = load_labels(v1 / "labels/images.0.npz")
    assert labels.image_names == tuple(f"images/{index}.jpg" for index in range(4))
    assert labels.visibility.shape == (4, len(labels.points)) and labels.visibility.sum(0).min() >= 2
    rotation = labels.cam_from_world[3, :, :3] @ labels.cam_from_world[0, :, :3].T
    expected = CAMERAS[3].cam_from_world[:, :3] @ CAMERAS[0].cam_from_world[:, :3].T
    np.testing.assert_allclose(rotation, expected, atol=0.02)


def test_interrupted_training_resumes(wam, v1):
    stages = "--stage", "encoder:0.0001", "--stage", "fine:0.0001"
    first_record = (v1 / "training/run.jsonl").read_text()
    run = wam("train", v1 / "scene/images", "-o", v1 / "training/run.safetensors", *stages, "--device", "cpu")
    assert run.code == 0 and "Resuming" in run.err
    records = (v1 / "training/run.jsonl").read_text().splitlines(keepends=True)
    assert records[0] == first_record and json.loads(records[1])["stage"] == "fine"


def test_match_store_returns_its_pairs_and_retrieval_features(v1):
    path = v1 / "scene/localization/wam-files/matches.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        [(settings,)] = connection.execute("SELECT DISTINCT settings FROM pairs").fetchall()
    records = [read_image_record(name, v1 / "scene/images" / name) for name in ("0.jpg", "1.jpg")]
    with closing(MatchStore(path, settings)) as store:
        control_points = store.read_pair(*records).control_points
        assert store.read_match_count(*records) == len(control_points) > 50
        assert RetrievalFeatures.from_bytes(store.read_blob(f"sketch {records[0].digest}")).codes.any()
    assert compute_median_transfer_error(control_points.points0, control_points.points1) < 0.3


def test_localization_map_loads_with_its_points(v1):
    path = v1 / "scene/localization/wam-files/map.npz"
    with closing(SubprocessRunner()) as colmap_runner, np.load(path) as stored:
        reference, key = load_reference_model(v1 / "scene", colmap_runner), str(stored["key"])
    with closing(MatchStore(path.with_name("matches.sqlite"), "")) as store:
        assert has_unlabeled_map_of(store, reference, PairSelection())
    point_map = read_map(path, key, reference, RetrievalOptions())
    assert len(point_map.model.points) == 371 and len(point_map.observations) == 4
    pose, (focal_length, *principal_point, _) = reference.model.cam_from_world[0], reference.model.cameras[0].params
    points = point_map.model.points[point_map.observations[0].track_ids] @ pose[:, :3].T + pose[:, 3]
    projected = focal_length * points[:, :2] / points[:, 2:] + principal_point - 0.5
    assert np.median(abs(projected - point_map.observations[0].points)) < 0.2


def test_evaluation_rows_load(v1):
    [row] = read_result_rows(next((v1 / "evaluation").iterdir()))
    assert (row["scene"], row["matches"], row["error"]) == ("shift", 405, pytest.approx(0.01476, abs=1e-5))


def test_database_and_output_directories_are_replaced_without_overwrite(wam, v1):
    assert wam("colmap-import", v1 / "scene", "--map", *FAST_ARGUMENTS).code == 0


def test_localization_results_are_extended(wam, v1):
    poses = v1 / "scene/localization/poses.txt"
    stored_line = poses.read_text()
    assert wam("localize", v1 / "scene", "--queries", v1 / "scene/images/1.jpg", *FAST_ARGUMENTS).code == 0
    assert poses.read_text().startswith(stored_line + "1.jpg ")
