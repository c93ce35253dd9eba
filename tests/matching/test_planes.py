import numpy as np
import pytest

from tests.matching.helpers import CENTER, SIZE, make_exact_matches, make_random_affine
from wamcli.geometry import make_affine
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.planes import select_unrectified_plane
from wamcli.matching.stage_options import (
    PlanePassOptions,
)
from wamcli.matching.views import make_full_view, make_overlap_views

PLANE_OPTIONS = PlanePassOptions(max_pass_count=1)


@pytest.mark.parametrize("seed", range(3))
def test_largest_unrectified_plane_is_selected(seed):
    rng, views = np.random.default_rng(seed), (make_full_view(SIZE, np.eye(2)),) * 2
    wall, side, far = (
        make_exact_matches(make_random_affine(rng, 0.05, 1) @ make_affine(np.diag(scales), CENTER, CENTER), stride)
        for scales, stride in (([1, 1], 16), ([0.4, 1], 40), ([2, 2], 40))
    )
    actual = select_unrectified_plane(Correspondences.concatenate([wall, side, far]), [views], PLANE_OPTIONS)
    assert np.array_equal(actual.points1, side.points1)
    assert not len(select_unrectified_plane(wall, [views], PLANE_OPTIONS))
    view_pairs = [views, make_overlap_views(side, (SIZE, SIZE), 640, 0.1)]
    assert np.array_equal(
        select_unrectified_plane(Correspondences.concatenate([wall, side, far]), view_pairs, PLANE_OPTIONS).points1,
        far.points1,
    )
