"""Undistorting models of a rendered box."""

import numpy as np
import pytest
from PIL import Image

from tests.wide_angle_rendering import (
    compute_rays,
    intersect_box,
    make_fisheye_camera,
    make_panorama_camera,
    make_pose,
    render_box,
    save_box_view,
)
from wamcli.colmap.cameras import Camera
from wamcli.colmap.model import SparseModel, read_model
from wamcli.colmap.model_writing import write_model
from wamcli.colmap.pinhole_views import UndistortionOptions, select_views
from wamcli.colmap.projection import project_rays, project_visible_rays
from wamcli.colmap.undistortion import assign_jpeg_names, assign_view_names, undistort_model
from wamcli.io.image_records import read_image_record

POSES = np.array([make_pose([-0.3, 0.1, 0], 15), make_pose([0.3, 0, 0.2], -5)])


def read_observations(model_directory):
    """Return each observation's pixel, image size and reprojection error. Runs in the COLMAP subprocess."""
    import pycolmap

    model = pycolmap.Reconstruction(model_directory)
    rows = [
        [*point.xy, image.camera.width, image.camera.height, *image.project_point(model.point3D(point.point3D_id).xyz)]
        for image in model.images.values()
        for point in image.get_observation_points2D()
    ]
    points, sizes, projections = np.split(np.array(rows), 3, axis=1)
    return points, sizes, np.linalg.norm(points - projections, axis=1)


def undistort_box(directory, camera, colmap_runner, rendering_camera=None):
    """Undistort a model of 500 points on all walls, check its observations, and return it with its images."""
    names = ["a.png", "b.png"]
    points = intersect_box(POSES[0], np.random.default_rng(0).normal(size=(500, 3)))
    keypoints, point_indices = [], []
    for name, pose in zip(names, POSES, strict=True):
        save_box_view(directory / name, rendering_camera or camera, pose)
        projections = colmap_runner.call(project_visible_rays, camera, points @ pose[:, :3].T + pose[:, 3])
        point_indices.append(np.flatnonzero(np.isfinite(projections[:, 0])))
        keypoints.append(projections[point_indices[-1]])
    source_model = SparseModel(names, [camera] * 2, POSES, points, point_indices)
    colmap_runner.call(write_model, source_model, keypoints, directory / "model")
    records = [read_image_record(name, directory / name) for name in names]
    colmap_runner.call(undistort_model, directory / "model", records, directory / "output")

    model = colmap_runner.call(read_model, directory / "output/sparse/0")
    observations, sizes, errors = colmap_runner.call(read_observations, directory / "output/sparse/0")
    assert ((observations >= 0) & (observations < sizes)).all() and errors.max() < 1e-3
    assert model.mean_track_length == 2 and {camera.model for camera in model.cameras} == {"PINHOLE"}
    return model, [np.asarray(Image.open(directory / "output/images" / name)) for name in model.names]


def compute_rendering_errors(model, images):
    """Return, for each image, the absolute difference from a direct rendering at its camera and pose."""
    views = zip(model.cameras, model.cam_from_world, images, strict=True)
    return [abs(render_box(camera, pose).astype(float) - image).mean(-1) for camera, pose, image in views]


def test_assign_jpeg_names_avoids_collisions():
    expected = {"a.heic": "a.heic.jpg", "A.png": "A.png.jpg", "b.webp": "b.jpg"}
    assert assign_jpeg_names(list(expected)) == expected


def test_assign_view_names_avoids_collisions():
    assert list(assign_view_names({"a.png": ["up"], "b.png": [""]}).values()) == ["a_up.jpg", "b.jpg"]
    assert list(assign_view_names({"a.png": ["up"], "A_up.png": [""]}).values()) == ["a__up.jpg", "A_up.jpg"]


def test_panorama_becomes_six_seamless_views_with_all_points(colmap_runner, tmp_path):
    model, images = undistort_box(tmp_path, make_panorama_camera(640), colmap_runner)
    assert model.names[:6] == [f"a_{face}.jpg" for face in ("back", "down", "front", "left", "right", "up")]
    assert (len(images), len(model.points), model.cameras[0].size) == (12, 500, (204, 204))
    errors = compute_rendering_errors(model, images)
    assert max(error.mean() for error in errors) < 5 and errors[0][:, 100:104].mean(0).max() < 5
    assert model.cam_from_world[5, 2, :3] == pytest.approx([0, -1, 0])


@pytest.mark.parametrize("field_of_view", [110, 180, 220])
def test_fisheye_view_is_bounded_and_has_no_black_border(colmap_runner, tmp_path, field_of_view):
    model, images = undistort_box(tmp_path, make_fisheye_camera(320, field_of_view), colmap_runner)
    camera = model.cameras[0]
    edge_ray = compute_rays(camera, np.array([0, camera.size[1] / 2]))
    assert 2 * np.degrees(np.arccos(edge_ray[2])) == pytest.approx(82 if field_of_view == 110 else 120, abs=4)
    assert len(model.points) > 30 and min(image.max(-1).min() for image in images) > 10
    assert max(error.mean() for error in compute_rendering_errors(model, images)) < 5


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("EUCM", (70, 70, 125, 88, 0.6, 1.1)),
        ("FOV", (70, 72, 120, 90, 1.1)),
        ("SIMPLE_DIVISION", (70, 120, 90, -0.3)),
        ("SIMPLE_RADIAL_FISHEYE", (70, 120, 90, -0.05)),
        ("SIMPLE_RADIAL", (200, 120, 90, 0.2)),
        ("OPENCV", (200, 200, 100, 95, -0.15, 0.02, 0, 0)),
    ],
)
def test_view_lies_inside_its_source_image(colmap_runner, tmp_path, model, params):
    camera, rendering_camera = Camera(model, (240, 180), params), Camera("PINHOLE", (240, 180), (200, 200, 120, 90))
    undistort_box(tmp_path, camera, colmap_runner, rendering_camera)
    [view] = colmap_runner.call(
        select_views, camera, [read_image_record("a", tmp_path / "a.png")], UndistortionOptions()
    )
    border = np.array([[x, y] for x in (0, 0.5, 1) for y in (0, 0.5, 1)]) * view.camera.size
    source_points = colmap_runner.call(project_rays, camera, compute_rays(view.camera, border))
    assert (source_points > -1).all() and (source_points < np.add(camera.size, 1)).all()
    assert min(view.camera.size) > 140 and max(view.camera.size) <= 480
