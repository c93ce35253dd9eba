import numpy as np

from wamcli.geometry import is_inside, make_affine, make_pixel_grid, make_rotation, transform_points
from wamcli.matching.correspondences import Correspondences

SIZE, CENTER = (640, 480), np.array([320.0, 240.0])


def make_random_affine(rng, max_angle, scale):
    linear = (
        make_rotation(rng.uniform(-max_angle, max_angle))
        @ np.diag(rng.uniform(0.85, 1.15, 2))
        * scale ** rng.uniform(-1, 1)
    )
    return make_affine(linear, CENTER, CENTER + rng.uniform(-9, 9, 2))


def make_exact_matches(truth, stride):
    points0 = make_pixel_grid(SIZE, stride).reshape(-1, 2)
    points1 = transform_points(truth, points0)
    matches = Correspondences(points0, points1, np.ones(len(points0)), np.tile(truth[:2, :2], (len(points0), 1, 1)))
    return matches[is_inside(points0, SIZE, 40) & is_inside(points1, SIZE, 40)]
