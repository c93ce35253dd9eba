"""Image names in pair lists, rankings, pose files and camera lists."""

import unicodedata
from contextlib import closing

import numpy as np
import pytest

from wamcli import InputError
from wamcli.colmap.cameras import read_intrinsics
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.poses import read_poses
from wamcli.sfm.pair_selection import read_pair_list, read_rankings


@pytest.fixture(scope="module")
def colmap_runner():
    with closing(SubprocessRunner()) as colmap_runner:
        yield colmap_runner


@pytest.mark.parametrize("seed", range(8))
def test_list_readers_normalize_image_names(colmap_runner, tmp_path, seed):
    rng, names, path = np.random.default_rng(seed), ["#3.jpg", "été/a b.jpg", "db/c.jpg"], tmp_path / "list.txt"
    name_variants = [
        unicodedata.normalize(rng.choice(["NFC", "NFD"]), rng.choice(["", "./"]) + name).replace(
            "/", rng.choice(["/", "\\", "//"])
        )
        for name in names
    ]
    path.write_text("# comment\n#db/c.jpg été/a b.jpg\n{0} {1}\n{2} {1}\n".format(*name_variants))
    assert read_pair_list(path, names) == [(names[0], names[1]), (names[2], names[1])]
    assert read_rankings(path, names[::2], names[1:2]) == {names[0]: [0], names[2]: [0]}
    path.write_text("".join(f"{name} 1 0 0 0 {index} 0 0\n" for index, name in enumerate(name_variants)))
    assert {name: pose[0, 3] for name, pose in read_poses(path, names).items()} == dict(
        zip(names, range(3), strict=True)
    )
    path.write_text("".join(f"{name} SIMPLE_PINHOLE 9 9 5 4 4\n" for name in name_variants))
    assert list(colmap_runner.call(read_intrinsics, path, names)) == names


def test_list_readers_reject_ambiguous_lines(tmp_path):
    (path := tmp_path / "list.txt").write_text("#3.jpg 4.jpg")
    with pytest.raises(InputError, match=r"list.txt:1: both #3.jpg and 3.jpg exist"):
        read_pair_list(path, ["#3.jpg", "3.jpg", "4.jpg"])
    path.write_text("a.jpg 1 0 0 0 0 0 0\n./a.jpg 1 0 0 0 5 0 0")
    with pytest.raises(InputError, match="another pose"):
        read_poses(path, ["a.jpg"])


def test_read_poses_drops_directories_on_one_side_only(tmp_path):
    (path := tmp_path / "poses.txt").write_text("day/a.jpg 1 0 0 0 0 0 0\nb.jpg 1 0 0 0 0 0 0")
    assert list(read_poses(path, ["a.jpg", "day/b.jpg"])) == ["a.jpg", "day/b.jpg"]
    assert not read_poses(path, ["night/a.jpg"])
