import numpy as np
import pytest

from scripts.packed_depth import pack_depth, unpack_depth


@pytest.mark.parametrize(("value_range", "unknown_ratio"), [(0.05, 0.4), (30, 0), (0, 0.5), (1, 1)])
def test_packed_depth_round_trips_within_half_a_step_and_keeps_nan(value_range, unknown_ratio, tmp_path):
    rng = np.random.default_rng(0)
    is_unknown = rng.random((30, 40)) < unknown_ratio
    depth = np.where(is_unknown, np.nan, 0.2 + value_range * rng.random((30, 40))).astype(np.float32)
    (tmp_path / "view.npz").write_bytes(pack_depth(depth))
    np.testing.assert_allclose(unpack_depth(tmp_path / "view.npz"), depth, atol=value_range / 2000)
