"""Pair lists and capture order."""

import numpy as np
import pytest
from PIL import Image

from wamcli.io.image_records import find_scene_images
from wamcli.sfm.pair_selection import read_pair_list, sort_by_capture_order


def test_sort_by_capture_order_compares_digits_numerically(tmp_path):
    for frame_index in (9, 10, 100, 2):
        Image.new("RGB", (90, 60)).save(tmp_path / f"frame{frame_index}.jpg")
    records = find_scene_images(tmp_path).records
    assert [records[index].name[5:-4] for index in sort_by_capture_order(records)] == ["2", "9", "10", "100"]


@pytest.mark.parametrize("seed", range(10))
def test_read_pair_list_accepts_any_whitespace_and_encoding(tmp_path, seed):
    rng, names = np.random.default_rng(seed), ["a.jpg", "my image.JPG", "été/b c.png", "it's.jpg"]
    pairs = [tuple(rng.choice(names, 2, replace=False).tolist()) for _ in range(8)]
    line_ending = rng.choice(["\n", "\r\n", " \r\n\r\n"])
    text = "".join(rng.choice([" ", "\t", "   "]).join(pair) + line_ending for pair in pairs)
    (tmp_path / "pairs.txt").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
    assert read_pair_list(tmp_path / "pairs.txt", names) == pairs
