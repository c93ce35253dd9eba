import numpy as np
import pytest

from tests.matching.helpers import SIZE, make_exact_matches, make_random_affine
from wamcli.geometry import is_inside, transform_points
from wamcli.matching.views import make_overlap_views


@pytest.mark.parametrize("seed", range(5))
def test_overlap_views_are_rectified(seed):
    truth = make_random_affine(np.random.default_rng(seed), np.pi, 4)
    seeds = make_exact_matches(truth, 8)
    first, second = make_overlap_views(seeds, (SIZE, SIZE), 640, 0.1)
    np.testing.assert_allclose((second.view_from_image @ truth @ first.image_from_view)[:2, :2], np.eye(2), atol=1e-6)
    assert is_inside(transform_points(first.view_from_image, seeds.points0), first.size).mean() > 0.95
    assert first.size[0] % 8 == second.size[1] % 8 == 0
