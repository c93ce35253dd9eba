"""Detecting matches between repeated structures."""

import numpy as np

from wamcli.geometry import make_pixel_grid
from wamcli.matching.correspondences import Correspondences
from wamcli.sfm.options import OutlierComponentOptions
from wamcli.sfm.outlier_components import find_outlier_components


def test_find_outlier_components_flags_repeated_window_but_not_near_object():
    points = make_pixel_grid((600, 400), 10).reshape(-1, 2)
    is_window, is_near_object = (abs(points - center).max(1) < 30 for center in ([560, 100], [200, 250]))
    shifts = 40 - 400 * is_window + 20 * is_near_object
    matches = Correspondences.from_points(points, points + np.outer(shifts, [1, 0]), np.ones(len(points)))
    assert np.array_equal(find_outlier_components(matches, 600, OutlierComponentOptions()), is_window)
