import numpy as np

from tests.rendering import intersect_room, make_camera, render_view
from tests.training.training_data import IMAGE_SIZE
from wamcli.matching.packed_pyramid import GrayPyramid, build_pyramid
from wamcli.training.stereo import estimate_inverse_depth


def test_stereo_recovers_depth_from_few_seed_points():
    cameras = [make_camera(angle, IMAGE_SIZE) for angle in (0, -10, 10)]
    views = [(GrayPyramid.from_levels(build_pyramid(render_view(camera, IMAGE_SIZE)[0])), camera) for camera in cameras]
    points, _ = intersect_room(cameras[0], np.random.default_rng(0).uniform(50, 250, (8, 2)))
    errors = abs(estimate_inverse_depth(views, points) * render_view(cameras[0], IMAGE_SIZE)[1][::4, ::4] - 1)
    assert np.isfinite(errors).mean() > 0.9
    assert np.nanmedian(errors) < 0.003 and np.nanquantile(errors, 0.97) < 0.02
