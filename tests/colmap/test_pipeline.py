"""What `wam colmap-import` writes, against a rendered room."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture
from tests.rendering import intersect_room, make_camera, render_view, save_model, save_room, save_view
from wamcli.colmap.model import read_model
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.evaluation.metrics import compute_pose_error
from wamcli.geometry import compute_relative_pose

pytestmark = pytest.mark.usefixtures("two_threads")

SIZE = (320, 240)
NAMES = ["a/0.JPG", "a/rotated.jpg", "b/2.heic", "b/3.webp", "it's;é--.png", "z.tiff"]
CAMERAS = {name: make_camera(8 * index - 20, SIZE) for index, name in enumerate(NAMES)}
GPS = (48.0, -2.0, 30.0)


def fetch_rows(database, statement):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


def read_keypoints(database):
    keypoint_rows = fetch_rows(
        database, "SELECT name, data FROM images JOIN keypoints USING (image_id) ORDER BY image_id"
    )
    return {name: np.frombuffer(data, "<f4").reshape(-1, 2) for name, data in keypoint_rows}


def compute_transfer_errors(database, cameras):
    """Return, for each pair of names, the distances in px of its inliers from their true positions."""
    points = {name: keypoints - 0.5 for name, keypoints in read_keypoints(database).items()}
    if rotated_name := next((name for name in points if "rotated" in name), None):
        points[rotated_name] = np.c_[SIZE[0] - 1 - points[rotated_name][:, 1], points[rotated_name][:, 0]]
    errors, names = {}, list(points)
    for pair_id, data in fetch_rows(database, "SELECT pair_id, data FROM two_view_geometries"):
        first, second = (names[image_id - 1] for image_id in divmod(pair_id, 2147483647))
        indices0, indices1 = np.frombuffer(data, "<u4").reshape(-1, 2).T
        truth = cameras[second].project(intersect_room(cameras[first], points[first][indices0])[0])[0]
        errors[first, second] = np.linalg.norm(truth - points[second][indices1], axis=1)
    return errors


def load_model(directory):
    with closing(SubprocessRunner()) as colmap_runner:
        return colmap_runner.call(read_model, directory)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    directory = tmp_path_factory.mktemp("my scene")
    for name, camera in CAMERAS.items():
        save_view(directory / "images" / name, camera, "rotated" in name, GPS if name == NAMES[0] else None)
    return directory


@pytest.fixture(scope="module")
def import_report(wam, scene):
    return wam("colmap-import", scene, "--undistort", "--hloc", "--json", *FAST_ARGUMENTS).json


@pytest.fixture
def database(import_report, scene):
    return scene / "database.db"


def test_every_image_format_is_in_database_and_model(import_report, database):
    assert list(read_keypoints(database)) == NAMES and not import_report["left_out"]
    assert import_report["model"]["registered"] == 6 and import_report["model"]["reprojection_error"] < 0.3


def test_keypoints_are_shared_by_pairs_and_form_long_tracks(import_report, database):
    [(inlier_count,)] = fetch_rows(database, "SELECT sum(rows) FROM two_view_geometries")
    assert 2 * inlier_count > 3 * sum(map(len, read_keypoints(database).values()))
    assert import_report["model"]["mean_track_length"] > 4


def test_matches_are_subpixel_in_colmap_coordinates(database):
    assert fetch_rows(
        database, "SELECT width, height FROM cameras JOIN images USING (camera_id) WHERE image_id = 2"
    ) == [SIZE[::-1]]
    errors = compute_transfer_errors(database, CAMERAS)
    assert len(errors) == 15 and max(map(np.median, errors.values())) < 0.2


def test_two_view_geometries_are_one_to_one_and_fit_inliers(database):
    points = list(read_keypoints(database).values())
    for pair_id, data, config, matrix in fetch_rows(
        database, "SELECT pair_id, data, config, F FROM two_view_geometries"
    ):
        pairs = np.frombuffer(data, "<u4").reshape(-1, 2)
        assert config in (3, 6) and all(len(set(column)) == len(pairs) for column in pairs.T)
        first, second = (
            points[image_id - 1][indices]
            for image_id, indices in zip(divmod(pair_id, 2147483647), pairs.T, strict=True)
        )
        lines = cv2.computeCorrespondEpilines(first, 1, np.frombuffer(matrix).reshape(3, 3))[:, 0]
        assert np.median(abs((lines[:, :2] * second).sum(1) + lines[:, 2])) < 0.3


def test_undistorted_model_is_upright_pinhole_and_fits_images(import_report, scene):
    model = load_model(scene / "undistorted/sparse/0")
    assert model.names == ["a/0.jpg", "a/rotated.jpg", "b/2.jpg", "b/3.jpg", "it's;é--.jpg", "z.jpg"]
    true_poses, colors = [camera.cam_from_world for camera in CAMERAS.values()], []
    common_point_indices = list(set.intersection(*map(set, model.point_indices)))
    for name, camera, pose, truth in zip(model.names, model.cameras, model.cam_from_world, true_poses, strict=True):
        with Image.open(scene / "undistorted/images" / name) as image:
            assert (image.format, image.size, camera.model) == ("JPEG", camera.size, "PINHOLE") and not image.getexif()
            gray = np.asarray(image.convert("L"), np.float32)
        assert compute_pose_error(
            compute_relative_pose(model.cam_from_world[0], pose), compute_relative_pose(true_poses[0], truth)
        ) < 3 or (truth is true_poses[0])
        camera_points = model.points[common_point_indices] @ pose[:, :3].T + pose[:, 3]
        projections = camera_points[:, :2] / camera_points[:, 2:] * camera.params[:2] + camera.params[2:] - 0.5
        colors.append(cv2.remap(gray, projections[None].astype(np.float32), None, cv2.INTER_LINEAR)[0])
    assert np.corrcoef(colors).min() > 0.97


def test_points_are_colored(import_report, scene):
    body = (scene / "sparse/0/points.ply").read_bytes().split(b"end_header\n")[1]
    colors = np.frombuffer(body, [("position", "<f4", 3), ("color", "u1", 3)])["color"]
    assert len(colors) == import_report["model"]["points"] and 100 < colors.mean() < 160 and colors.std() > 20


def test_hloc_files_contain_database_matches_in_hloc_coordinates(scene, database):
    with h5py.File(scene / "hloc/features.h5") as features, h5py.File(scene / "hloc/matches.h5") as matches:
        for name, points in read_keypoints(database).items():
            assert np.allclose(features[name]["keypoints"][()], points - 0.5, atol=1e-3)
        matched_indices = matches["a-0.JPG/a-rotated.jpg/matches0"][()]
    [(data,)] = fetch_rows(database, "SELECT data FROM two_view_geometries ORDER BY pair_id LIMIT 1")
    assert matched_indices.dtype == np.int32
    assert np.array_equal(
        np.c_[np.flatnonzero(matched_indices >= 0), matched_indices[matched_indices >= 0]].ravel(),
        np.frombuffer(data, "<u4"),
    )


@pytest.mark.skipif(not shutil.which("colmap"), reason="needs a colmap program on the PATH")
def test_colmap_executable_maps_database(database, scene, tmp_path):
    copy = shutil.copy(database, tmp_path)
    paths = ["--database_path", copy, "--image_path", scene / "images", "--output_path", tmp_path]
    subprocess.run(["colmap", "mapper", *paths, "--Mapper.extract_colors", "0"], check=True, capture_output=True)
    assert load_model(tmp_path / "0").names == NAMES
    assert fetch_rows(database, "SELECT prior_tx, prior_ty, prior_tz FROM images WHERE image_id = 1") == [GPS]


@pytest.mark.parametrize("directory", [".", os.environ.get("WAM_TEST_OLD_PYCOLMAP")], ids=["installed", "old"])
def test_pycolmap_maps_database_and_keeps_gps(directory, database, tmp_path):
    if not directory:
        pytest.skip("needs WAM_TEST_OLD_PYCOLMAP, a directory with pycolmap 3.13")
    script = """
import pycolmap
[model] = pycolmap.incremental_mapping("database.db", ".", ".", {"extract_colors": False}).values()
with pycolmap.Database.open("database.db") as database:
    [prior] = [database.read_pose_prior(1)] if pycolmap.__version__ < "4" else database.read_all_pose_priors()
    print(model.num_reg_images(), database.num_pose_priors(), *prior.position)
"""
    shutil.copy(database, tmp_path)
    environment = os.environ | {"PYTHONPATH": os.path.abspath(directory)}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert list(map(float, process.stdout.split())) == [6, 1, *GPS], process.stderr


def test_tracks_are_accurate_across_threefold_scale_change(wam, tmp_path):
    cameras = {"far.png": make_camera(-10, (480, 360)), "middle.png": make_camera(10, (480, 360))}
    cameras["near.png"] = replace(make_camera(0, (480, 360)), focal_length=3 * cameras["far.png"].focal_length)
    for name, camera in cameras.items():
        save_view(tmp_path / name, camera)
    assert wam("colmap-import", tmp_path, *FAST_ARGUMENTS).code == 0
    for (_, second), errors in compute_transfer_errors(tmp_path / "database.db", cameras).items():
        assert len(errors) > 50 and np.quantile(errors, 0.9) < 0.35 * (3 if second == "near.png" else 1)


def test_distorted_24_megapixel_images_map_as_accurately_as_small_ones(wam, tmp_path):
    cameras, scores = {f"{index}.jpg": make_camera(9 * index - 18, (600, 400)) for index in range(5)}, []
    for distortion, size in ((0, (600, 400)), (-0.12, (6000, 4000))):
        scene = tmp_path / str(size[0])
        save_model(scene / "reference", cameras)
        for name, camera in cameras.items():
            pixels = render_view(replace(camera, radial_distortion=distortion), (600, 400))[0]
            cv2.imwrite(str(scene / name), cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC))
        assert wam("colmap-import", scene, "--map", "--cameras", "single", *FAST_ARGUMENTS).code == 0
        scores.append(wam("eval", "scene", scene, "--model", scene / "sparse/0", "--json").json["auc"]["5"])
    assert load_model(scene / "sparse/0").cameras[0].params[3] == pytest.approx(-0.12, abs=0.02)
    assert scores[0] > 90 and scores[1] > scores[0] - 3


@pytest.mark.parametrize("mapper", ["incremental", "global"])
def test_fix_intrinsics_keeps_camera_parameters(wam, tmp_path, mapper):
    save_room(tmp_path, [-15, -5, 5, 15])
    camera_arguments = "--camera-model", "pinhole", "--camera-params", "350,351,160,120", "--fix-intrinsics"
    result = wam("colmap-import", tmp_path, "--mapper", mapper, *camera_arguments, *FAST_ARGUMENTS)
    assert result.code == 0, result.err
    assert [camera.params for camera in load_model(tmp_path / "sparse/0").cameras] == [(350, 351, 160, 120)] * 4


@pytest.mark.parametrize(("focal_lengths", "camera_count"), [([352] * 5, 1), ([352, 372, 352, 372, 352], 5)])
def test_images_without_exif_share_camera_only_if_focal_lengths_agree(wam, tmp_path, focal_lengths, camera_count):
    for index, focal_length in enumerate(focal_lengths):
        save_view(tmp_path / f"{index}.png", replace(make_camera(10 * index - 20, SIZE), focal_length=focal_length))
    assert wam("colmap-import", tmp_path, "--map", *FAST_ARGUMENTS).code == 0
    estimates = [camera.params[0] for camera in load_model(tmp_path / "sparse/0").cameras]
    assert len(set(estimates)) == camera_count and estimates == pytest.approx(focal_lengths, rel=0.02)


def test_masks_exclude_pixels_and_are_not_imported_as_images(wam, tmp_path):
    save_room(tmp_path, [-8, 0, 8, 4])
    mask = np.full(SIZE[::-1], 255, np.uint8)
    mask[:, :160] = 0
    (tmp_path / "masks").mkdir()
    Image.fromarray(mask).save(tmp_path / "masks/1.png.png")
    for _ in range(2):  # The second run also finds the first one's outputs in the directory.
        assert wam("colmap-import", tmp_path, "--undistort", "--json", *FAST_ARGUMENTS).json["photos"] == 4
    points = read_keypoints(tmp_path / "database.db")
    assert points["1.png"][:, 0].min() > 159 and points["0.png"][:, 0].min() < 50


def test_report_names_corrupt_images_poorly_connected_images_and_components(wam, tmp_path):
    save_room(tmp_path, [-5, 5])
    texture = make_texture(3, 340, 240)
    for name, pixels in (("x.png", texture[:, :320]), ("y.png", texture[:, 20:]), ("isolated.png", make_texture(4))):
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "truncated.png").write_bytes((tmp_path / "0.png").read_bytes()[:9000])
    (tmp_path / "empty.jpg").touch()
    result = wam("colmap-import", tmp_path, "--json", *FAST_ARGUMENTS)
    assert result.json["groups"] == [["0.png", "1.png"], ["x.png", "y.png"]] and result.json["weak"] == ["isolated.png"]
    assert "truncated.png" in result.err and "empty.jpg" in result.err and "colmap mapper" in result.json["next"]


def test_missing_model_exits_1_with_reason(wam, tmp_path):
    for seed in range(3):
        Image.fromarray(make_texture(seed)).save(tmp_path / f"{seed}.png")
    result = wam("colmap-import", tmp_path, "--map", *FAST_ARGUMENTS)
    assert result.code == 1 and "no two images could be matched" in result.err and not (tmp_path / "sparse/0").exists()
