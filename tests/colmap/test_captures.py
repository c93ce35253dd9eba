"""Captures that defeat a mapper's defaults give a right model, or a failure with its cause."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from benchmarks.capture_format import Capture, get_model_poses
from benchmarks.capture_verdict import compute_median_errors, compute_pair_errors
from tests.helpers import FAST_ARGUMENTS, make_texture
from tests.rendering import intersect_room, make_camera, render_view
from tests.wide_angle_rendering import make_fisheye_camera, make_panorama_camera, make_pose, render_box, save_box_view
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import read_model
from wamcli.geometry import make_pixel_grid

SIZE = (320, 240)
PINHOLE = Camera("PINHOLE", SIZE, (220, 220, 160, 120))
ROOM_CAMERAS = [make_camera(9 * index - 18, SIZE) for index in range(5)]
ROOM_POSES = [camera.cam_from_world for camera in ROOM_CAMERAS]
WIDE_POSES = [make_pose([0.35 * index - 0.6, 0.1 * (-1) ** index, 0.2 * (index % 3)], 12 * index) for index in range(4)]


def save_images(directory, images, prefix="", tags=lambda index: {}):
    directory.mkdir(exist_ok=True)
    for index, pixels in enumerate(images):
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = tags(index)
        Image.fromarray(pixels).save(directory / f"{prefix}{index}.jpg", quality=95, exif=exif.tobytes())


def render_room(cameras=ROOM_CAMERAS):
    return [render_view(camera, SIZE)[0] for camera in cameras]


def reconstruct(wam, directory, *arguments):
    return wam("colmap-import", directory, "--map", "--json", *FAST_ARGUMENTS, *arguments)


def assert_poses(colmap_runner, directory, poses, max_error=1):
    """All images are registered, and the median errors of rotation and of signed direction are small."""
    model, true_poses = colmap_runner.call(read_model, directory / "sparse/0"), dict(enumerate(poses))
    true_poses = {f"{index}.jpg": pose for index, pose in true_poses.items()}
    assert model.names == list(true_poses)
    errors = compute_pair_errors(get_model_poses(model), Capture("", [model.names], true_poses))
    assert max(compute_median_errors(errors)) < max_error
    return model


@pytest.mark.parametrize("mapper", ["auto", "global"])
def test_forward_motion_is_mapped_forward_with_one_camera(wam, colmap_runner, tmp_path, mapper):
    poses = [make_pose([0.03 * index**2, 0, 0.22 * index - 1.7], 4 * index) for index in range(5)]
    save_images(tmp_path, [render_box(PINHOLE, pose) for pose in poses])
    report = reconstruct(wam, tmp_path, "--mapper", mapper).json
    assert (report["cameras"], report["mapper"], report["mappings"], report["static_masks"]) == (1, "global", 1, None)
    assert_poses(colmap_runner, tmp_path, poses)


@pytest.mark.parametrize("mapper", ["auto", "incremental", "global"])
def test_pure_rotation_exits_1_and_names_the_cause(wam, tmp_path, mapper):
    save_images(tmp_path, [render_box(PINHOLE, make_pose([0.5, 0, 0], 15 * index)) for index in range(4)])
    result = reconstruct(wam, tmp_path, "--mapper", mapper)
    assert result.code == 1 and "pure rotation" in result.err and not (tmp_path / "sparse/0").exists()


def test_dashboard_is_masked_saved_and_reported(wam, colmap_runner, tmp_path):
    images = render_room()
    for pixels in images:
        pixels[190:] = make_texture(1)[190:]
    save_images(tmp_path, images)
    report = reconstruct(wam, tmp_path).json
    assert report["mappings"] == 1 and list(report["static_masks"]["ratios"].values()) == pytest.approx(
        [0.22] * 5, abs=0.03
    )
    mask = np.array(Image.open(f"{report['static_masks']['path']}/0.jpg.png"))
    assert not mask[194:].any() and mask[:180].mean() > 0.97 * 255
    assert_poses(colmap_runner, tmp_path, ROOM_POSES)
    assert reconstruct(wam, tmp_path).json["pairs_matched_now"] == 0
    assert wam("localize", tmp_path, "--hold-out", 5, *FAST_ARGUMENTS).code == 0
    assert wam("colmap-import", tmp_path, "--keep-static", "--json", *FAST_ARGUMENTS).json["static_masks"] is None


def test_turntable_model_follows_the_object(wam, colmap_runner, tmp_path):
    images = render_room()
    for index, pixels in enumerate(images):
        images[index] = make_texture(1)
        images[index][40:210, 60:260] = pixels[40:210, 60:260]
    save_images(tmp_path, images)
    assert reconstruct(wam, tmp_path).json["static_masks"]
    assert_poses(colmap_runner, tmp_path, ROOM_POSES, max_error=2)


def test_skyline_behind_translating_camera_is_not_masked(wam, tmp_path):
    images = [render_box(PINHOLE, make_pose([0.15 * index, 0, -1.5])) for index in range(4)]
    for pixels in images:
        pixels[:80] = make_texture(1)[:80]
    save_images(tmp_path, images)
    assert wam("colmap-import", tmp_path, "--json", *FAST_ARGUMENTS).json["static_masks"] is None


@pytest.mark.parametrize("is_tagged", [True, False])
def test_digital_zoom_gets_its_own_camera(wam, colmap_runner, tmp_path, is_tagged):
    zooms = [1, 1, 1.6, 1, 1]
    cameras = [replace(camera, focal_length=352 * zoom) for camera, zoom in zip(ROOM_CAMERAS, zooms, strict=True)]
    tags = [
        {ExifTags.Base.FocalLengthIn35mmFilm: 38, ExifTags.Base.DigitalZoomRatio: zoom**is_tagged} for zoom in zooms
    ]
    save_images(tmp_path, render_room(cameras), tags=tags.__getitem__)
    assert reconstruct(wam, tmp_path).json["cameras"] == 2
    model = assert_poses(colmap_runner, tmp_path, ROOM_POSES)
    assert [camera.params[0] / 352 for camera in model.cameras] == pytest.approx(zooms, rel=0.03)
    with closing(sqlite3.connect(tmp_path / "database.db")) as database:
        assert database.execute("SELECT camera_id FROM images").fetchall() == [(1,), (1,), (2,), (1,), (1,)]


@pytest.mark.parametrize("mapper", ["auto", "global"])
def test_tagged_panoramas_are_verified_on_rays_and_mapped(wam, colmap_runner, tmp_path, mapper):
    for index, pose in enumerate(WIDE_POSES):
        save_box_view(tmp_path / f"{index}.jpg", make_panorama_camera(512), pose, is_tagged=True)
    assert reconstruct(wam, tmp_path, "--mapper", mapper, "--size", 384).code == 0
    assert assert_poses(colmap_runner, tmp_path, WIDE_POSES).cameras[0].model == "EQUIRECTANGULAR"
    with closing(sqlite3.connect(tmp_path / "database.db")) as database:
        rows = database.execute(
            "SELECT config, length(E), 1.0 * geometry.rows / matches.rows"
            " FROM two_view_geometries AS geometry JOIN matches USING (pair_id)"
        ).fetchall()
    assert len(rows) == 6 and all(row[:2] == (2, 72) and row[2] > 0.97 for row in rows)


def test_fisheye_is_mapped_without_parameters(wam, colmap_runner, tmp_path):
    camera = make_fisheye_camera(384, 180)
    for index, pose in enumerate(WIDE_POSES):
        save_box_view(tmp_path / f"{index}.jpg", camera, pose)
    assert reconstruct(wam, tmp_path, "--camera-model", "OPENCV_FISHEYE").json["cameras"] == 1
    model = assert_poses(colmap_runner, tmp_path, WIDE_POSES)
    assert model.cameras[0].params[0] == pytest.approx(camera.params[0], rel=0.03)


def test_scenes_with_one_common_part_become_two_models(wam, colmap_runner, tmp_path):
    first = render_room(ROOM_CAMERAS[::2])
    cameras = [make_camera(degrees, SIZE) for degrees in (-14, 4, 14)]
    second = render_room(cameras)
    for pixels, camera in zip(second, cameras, strict=True):
        wall_points = intersect_room(camera, make_pixel_grid(SIZE))[0][..., :2].astype(np.float32)
        is_different = abs(wall_points).max(-1) > 0.38
        pixels[is_different] = cv2.remap(make_texture(10, 800, 800), 80 * wall_points + 400, None, cv2.INTER_LINEAR)[
            is_different
        ]
    save_images(tmp_path / "images", first, "a")
    save_images(tmp_path / "images", second, "b")
    report = reconstruct(wam, tmp_path, "--size", 320).json
    groups = [[f"{prefix}{index}.jpg" for index in range(3)] for prefix in "ab"]
    assert report["false_links"] and sorted(report["groups"]) == groups
    assert sorted(colmap_runner.call(read_model, tmp_path / f"sparse/{index}").names for index in (0, 1)) == groups

    shutil.copytree(tmp_path / "images", tmp_path / "all")
    for name in groups[1]:
        (tmp_path / "images" / name).unlink()
    assert len(reconstruct(wam, tmp_path, "--size", 320).json["stale"]) == 1 and not (tmp_path / "sparse/1").exists()
    assert len(wam("colmap-import", tmp_path / "all", "--keep-links", "--json", *FAST_ARGUMENTS).json["groups"]) == 1
