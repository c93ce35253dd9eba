"""Fixing and rescaling cameras whose intrinsics are known."""

import pytest

from tests.helpers import FAST_ARGUMENTS
from tests.rendering import save_room
from wamcli import Camera
from wamcli.colmap.cameras import parse_camera, rescale_camera
from wamcli.colmap.model import read_model
from wamcli.errors import InputError


def test_fix_intrinsics_keeps_listed_and_common_parameters_constant(wam, colmap_runner, tmp_path):
    save_room(tmp_path, [-15, -5, 5, 15])
    (tmp_path / "intrinsics.txt").write_text("./0.png PINHOLE 320 240 353 353 160 120")
    camera_arguments = (
        "--camera-model",
        "PINHOLE",
        "--camera-params",
        "350,351,160,120",
        "--intrinsics",
        tmp_path / "intrinsics.txt",
    )
    assert wam("colmap-import", tmp_path, "--map", "--fix-intrinsics", *camera_arguments, *FAST_ARGUMENTS).code == 0
    cameras = colmap_runner.call(read_model, tmp_path / "sparse/0").cameras
    assert [camera.params[:2] for camera in cameras] == [(353, 353), *[(350, 351)] * 3]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((400, 267), (350, 200, 133.5, 0.1)),
        ((1600, 1067), (1400, 800, 533.5, 0.1)),
        ((400, 300), None),
        ((794, 530), None),
    ],
)
def test_rescale_camera_requires_uniform_resize(colmap_runner, size, expected):
    camera = Camera("SIMPLE_RADIAL", (800, 534), (700, 400, 267, 0.1))
    rescaled = colmap_runner.call(rescale_camera, camera, size)
    assert rescaled.size == (size if expected else camera.size)
    assert rescaled.params == pytest.approx(expected or camera.params, rel=1e-3)


def test_panorama_intrinsics_must_be_the_image_size(colmap_runner):
    camera = colmap_runner.call(parse_camera, ["EQUIRECTANGULAR", "800", "400", "800", "400"], "list:1")
    assert camera.params == (800, 400) and camera.is_wide_angle
    with pytest.raises(InputError, match="width and height"):
        colmap_runner.call(parse_camera, ["EQUIRECTANGULAR", "800", "400", "400", "200"], "list:1")
