import numpy as np

from wamcli.geometry import is_inside, make_pixel_grid
from wamcli.training.posed_scene import PosedScene


def test_stereo_depth_is_denser_than_interpolation_and_cached(training_directory, scene_labels, tmp_path, monkeypatch):
    def load_inverse_depth(depth_directory):
        return PosedScene(training_directory, scene_labels, depth_directory).load_view(2).inverse_depth

    computed = load_inverse_depth(tmp_path / "depth")
    assert np.isfinite(computed).sum() > np.isfinite(load_inverse_depth(None)).sum()
    monkeypatch.delattr("wamcli.training.posed_scene.estimate_inverse_depth")
    np.testing.assert_array_equal(load_inverse_depth(tmp_path / "depth"), computed)


def test_posed_pair_correspondences_lie_on_their_epipolar_lines(training_directory, scene_labels):
    rng, grid = np.random.default_rng(0), make_pixel_grid((192, 192), 8)
    scene = PosedScene(training_directory, scene_labels, None)
    pair = next(filter(None, (scene.sample_pair(rng, 192) for _ in range(8))))
    for index in (0, 1):
        warp = pair.transfer_points(index, grid)
        is_covisible = is_inside(warp, (192, 192))
        lines, points = pair.compute_epipolar_lines(index, grid)[is_covisible], warp[is_covisible]
        assert len(points) > 30 and abs((lines[:, :2] * points).sum(1) + lines[:, 2]).max() < 0.5
        np.testing.assert_allclose(np.linalg.norm(lines[:, :2], axis=1), 1)
