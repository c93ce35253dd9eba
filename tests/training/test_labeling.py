import numpy as np
import pytest

from tests.helpers import FAST_ARGUMENTS
from tests.rendering import make_camera
from tests.training.training_data import IMAGE_SIZE, VIEW_ANGLES
from wamcli.training.labels import load_labels


@pytest.mark.parametrize("method", ["sift", "wam"])
def test_label_recovers_poses_and_skips_unrelated_images(wam, training_directory, label_directory, tmp_path, method):
    if method == "wam":
        label_directory = tmp_path
        assert wam("label", training_directory, "-o", label_directory, "--only", "room é", *FAST_ARGUMENTS).code == 0
    (path,) = label_directory.iterdir()
    labels = load_labels(path)
    assert labels.image_names == tuple(f"room é/{index}.PNG" for index in range(5))
    first_rotation, last_rotation = (make_camera(VIEW_ANGLES[i], IMAGE_SIZE).cam_from_world[:, :3] for i in (0, -1))
    relative_rotation = labels.cam_from_world[-1, :, :3] @ labels.cam_from_world[0, :, :3].T
    np.testing.assert_allclose(relative_rotation, last_rotation @ first_rotation.T, atol=0.01)


def test_label_rejects_a_foreign_label_file(wam, training_directory, tmp_path):
    (tmp_path / "unrelated.0.npz").write_text("user data")
    result = wam("label", training_directory, "-o", tmp_path, "--only", "unrelated", "--sift", "-q")
    assert result.is_input_error("not a label file")
