import numpy as np

from tests.helpers import make_texture
from tests.matching.helpers import SIZE
from wamcli.geometry import make_pixel_grid
from wamcli.io.images import read_image
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.overlay import is_overlay
from wamcli.matching.stage_options import (
    OverlayOptions,
)


def test_watermark_is_detected_despite_coplanar_outliers():
    images = tuple(ImagePyramid(read_image(make_texture(seed, *SIZE)), None) for seed in (0, 1))
    text = make_pixel_grid((300, 40), 10).reshape(-1, 2) + np.array([100, 200])
    outliers = np.random.default_rng(0).uniform([300, 380], [340, 420], (20, 2))
    matches = Correspondences.from_points(
        np.r_[text, outliers], np.r_[text, outliers - [40, 60]], np.ones(len(text) + 20)
    )
    assert is_overlay(images, matches, OverlayOptions())
    assert not is_overlay((images[0], images[0]), matches, OverlayOptions())
