"""Reading manually edited text models."""

import numpy as np
import pytest

from tests.rendering import format_pose, make_camera, save_model
from wamcli import InputError
from wamcli.colmap.model import read_model

SIZE = (90, 60)


@pytest.mark.parametrize("seed", range(8))
def test_read_model_accepts_any_blank_lines(colmap_runner, tmp_path, seed):
    rng, cameras = np.random.default_rng(seed), {f"my {index}.png": make_camera(9 * index, SIZE) for index in range(4)}
    save_model(tmp_path / "model", cameras)
    endings = ["\n", "\n\n", "\r\n\r\n\r\n", "\n1.5 2.5 -1\n", "\n\n3 4 -1\t5 6 -1\n# note\n"]
    lines = [
        f"{index}\t{format_pose(camera)} {index} {name}" for index, (name, camera) in enumerate(cameras.items(), 1)
    ]
    (tmp_path / "model/images.txt").write_text(
        "".join(line + rng.choice(endings) for line in lines).rstrip(), "utf-8-sig"
    )
    model = colmap_runner.call(read_model, tmp_path / "model")
    assert model.names == list(cameras)
    np.testing.assert_allclose(model.cam_from_world, [camera.cam_from_world for camera in cameras.values()], atol=1e-9)


@pytest.mark.parametrize(
    ("line", "message"), [("2 1 0 0 0 0 0 0 7 b.png", "camera 7"), ("2 1 0 0 0 0 0 1 b.png", "expected")]
)
def test_read_model_reports_invalid_line(colmap_runner, tmp_path, line, message):
    save_model(tmp_path / "model", {"a.png": make_camera(0, SIZE)})
    with (tmp_path / "model/images.txt").open("a") as file:
        file.write(line)
    with pytest.raises(InputError, match=f"images.txt:3: {message}"):
        colmap_runner.call(read_model, tmp_path / "model")
