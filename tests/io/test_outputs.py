"""Overwrite protection: only unmodified outputs of wam are replaced, and never an input."""

import os
import shutil
import stat

import numpy as np
import pytest
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture
from wamcli import InputError
from wamcli.io.files import has_valid_signature
from wamcli.io.outputs import check_output_directory, replace_directory
from wamcli.network.registry import find_weights


@pytest.fixture
def image_paths(tmp_path):
    paths = tmp_path / "a.png", tmp_path / "b.png"
    for path, offset in zip(paths, (0, 10), strict=True):
        Image.fromarray(make_texture(0, 170, 120)[:, offset : offset + 160]).save(path)
    return paths


@pytest.mark.parametrize(("flag", "name"), [("--plot", "image.jpg"), ("-o", "database.db"), ("-o", "m.npz")])
def test_match_replaces_user_file_only_with_overwrite(wam, image_paths, tmp_path, flag, name):
    path = tmp_path / name
    path.write_bytes(b"the user's data")
    assert wam("match", *image_paths, flag, path, *FAST_ARGUMENTS).is_input_error(path, "--overwrite")
    assert path.read_bytes() == b"the user's data"
    assert wam("match", *image_paths, flag, path, "--overwrite", *FAST_ARGUMENTS).code == 0 and has_valid_signature(
        path
    )


def test_match_replaces_outputs_unless_modified(wam, image_paths, tmp_path):
    matches_path, plot_path = tmp_path / "m.npz", tmp_path / "p.png"
    matches_path.touch()  # An empty file, as mktemp creates, is replaceable.
    for _ in range(2):
        assert wam("match", *image_paths, "-o", matches_path, "--plot", plot_path, *FAST_ARGUMENTS).code == 0
    np.savez(matches_path, **dict(np.load(matches_path)))
    Image.open(plot_path).rotate(1).save(plot_path)
    assert wam("match", *image_paths, "-o", matches_path, *FAST_ARGUMENTS).is_input_error(matches_path, "--overwrite")
    assert wam("match", *image_paths, "--plot", plot_path, *FAST_ARGUMENTS).is_input_error(plot_path, "--overwrite")


def test_overwrite_never_replaces_input_or_special_file(wam, image_paths, tmp_path):
    weights = shutil.copy(find_weights(None).path, tmp_path)
    (tmp_path / "link.png").symlink_to(image_paths[0])
    os.link(image_paths[1], tmp_path / "hard.png")
    os.mkfifo(tmp_path / "fifo")
    assert wam("match", *image_paths, "--weights", weights, "-o", weights, "--overwrite").is_input_error(
        "one of the inputs"
    )
    for name in ("link.png", "hard.png"):
        assert wam("match", *image_paths, "--plot", tmp_path / name, "--overwrite").is_input_error("one of the inputs")
    assert wam("match", *image_paths, "-o", tmp_path / "fifo", "--overwrite").is_input_error("special file")
    assert stat.S_ISFIFO((tmp_path / "fifo").stat().st_mode)
    assert wam("match", *image_paths, "-o", tmp_path / "x.pdf", "--plot", tmp_path / "x.pdf").is_input_error("both")


def test_inspect_never_replaces_input(wam, image_paths, tmp_path):
    input_path = image_paths[0].rename(tmp_path / "steps.png")
    assert wam("inspect", input_path, image_paths[1], "-o", tmp_path, "--overwrite").is_input_error("one of the inputs")


def test_matches_save_requires_overwrite_and_follows_symlinks(matcher, image_paths, tmp_path):
    matches, target_path, link_path = matcher.match(*image_paths), tmp_path / "m.npz", tmp_path / "link.npz"
    target_path.write_text("the user's data")
    link_path.symlink_to(target_path)
    with pytest.raises(InputError, match="not an unmodified output"):
        matches.save(link_path)
    matches.save(link_path, overwrite=True)
    matches.save(link_path)
    assert link_path.is_symlink() and np.array_equal(np.load(target_path)["inliers"], matches.inliers)


@pytest.mark.parametrize(("name", "is_replaceable"), [(".notes", False), ("sub/notes", False), (".DS_Store", True)])
def test_check_output_directory_rejects_added_file_or_contained_input(tmp_path, name, is_replaceable):
    with replace_directory(tmp_path / "out") as directory:
        (directory / "sub").mkdir()
        (directory / "sub/output").write_text("output")
    (tmp_path / "out" / name).write_text("the user's data")
    if is_replaceable:
        check_output_directory(tmp_path / "out")
    else:
        with pytest.raises(InputError, match="changed or added"):
            check_output_directory(tmp_path / "out")
    with pytest.raises(InputError, match="contains the input"):
        check_output_directory(tmp_path / "out", [tmp_path / "out/sub/output"], overwrite=True)


def test_eval_separates_results_by_precision_and_preserves_edited_plot(wam, image_paths, tmp_path, monkeypatch):
    for index, path in enumerate(image_paths, 1):
        path.rename(tmp_path / f"{index}.png")
    (tmp_path / "H_1_2").write_text("1 0 -10\n0 1 0\n0 0 1\n")
    command = "eval", "homography", tmp_path, "-o", tmp_path / "out", "-q", "--json", *FAST_ARGUMENTS
    for precision in ("float32", "float32", "bfloat16"):
        monkeypatch.setattr("wamcli.matching.matcher.select_fastest_precision", lambda _device, value=precision: value)
        assert wam(*command).json["auc"]["3"] > 90
    assert len(list(tmp_path.glob("out/*.jsonl"))) == 2
    for path in tmp_path.glob("out/*.png"):
        path.write_text("annotated")
    assert "--overwrite" in wam(*command).err
    assert {path.read_text() for path in tmp_path.glob("out/*.png")} == {"annotated"}
