"""Images whose width exceeds the range of 16-bit coordinates."""

import numpy as np
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture


def test_commands_support_66000_px_width_except_undistort(wam, tmp_path):
    strip = np.hstack([make_texture(seed, 6650, 40) for seed in range(10)])
    for name, offset in (("a.png", 0), ("b.png", 300)):
        Image.fromarray(strip[:, offset : offset + 66_000]).save(tmp_path / name, compress_level=1)
    assert wam("match", tmp_path / "a.png", tmp_path / "b.png", "--json", *FAST_ARGUMENTS).json["size0"] == [66_000, 40]
    assert wam("colmap-import", tmp_path, "--json", *FAST_ARGUMENTS).json["photos"] == 2
    assert wam("colmap-import", tmp_path, "--undistort", *FAST_ARGUMENTS).is_input_error("a.png", "32,766 px")
