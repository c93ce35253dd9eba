import numpy as np
import pycolmap
import pytest

from benchmarks.capture_renderer import Face, make_pose, render_images

BLACK = np.zeros((64, 64, 3), np.uint8)


def compute_dark_centroid(image):
    weights = (160 - image[..., 0].astype(float)).clip(0)
    return (np.indices(weights.shape)[::-1] * weights).sum((1, 2)) / weights.sum() + 0.5


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("SIMPLE_RADIAL", [150, 160, 80, -0.05]),
        ("OPENCV_FISHEYE", [51, 51, 160, 80, 0, 0, 0, 0]),
        ("EQUIRECTANGULAR", [320, 160]),
    ],
)
def test_face_is_rendered_at_its_projection(model, params):
    camera, pose = pycolmap.Camera(model=model, width=320, height=160, params=params), make_pose([1, 0, 0], 10, 5, 20)
    face = Face([[-0.2, -0.7, 4], [0.4, 0, 0], [0, 0.4, 0]], BLACK)
    [image], [background] = (
        render_images(camera, [pose], [face]),
        render_images(camera, [pose], [face.transform(make_pose([0, 0, 8]))]),
    )
    image[background[..., 0] < 160] = 255  # outside the fisheye's circle
    assert compute_dark_centroid(image) == pytest.approx(camera.img_from_cam(pose @ [0, -0.5, 4, 1]), abs=0.25)


def test_fixed_face_ignores_the_pose():
    camera = pycolmap.Camera(model="SIMPLE_PINHOLE", width=64, height=48, params=[40, 32, 24])
    face = Face([[0, 0, 1], [0.2, 0, 0], [0, 0.2, 0]], BLACK)
    for image in render_images(camera, [make_pose([0, 0, 0]), make_pose([3, 0, 0], 90)], [], [face]):
        assert compute_dark_centroid(image) == pytest.approx([36, 28], abs=0.05)
