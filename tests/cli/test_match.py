import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture
from wamcli.matching.results import Rejection

REPORT_KEYS = ["matches", "inliers", "geometry", "weights", "time"]


def test_match_writes_files_and_report(wam, stereo_files, tmp_path):
    result = wam("match", *stereo_files, "-o", tmp_path / "m", "--plot", tmp_path / "p.PNG")
    assert result.code == 0
    assert [line.split()[0] for line in result.out.splitlines()] == REPORT_KEYS
    stored = np.load(tmp_path / "m")
    match_count = int(result.out.split()[1])
    assert stored["keypoints0"].shape == stored["keypoints1"].shape == (match_count, 2)
    assert stored["inliers"].dtype == bool
    assert stored["inliers"].sum() == int(result.out.split()[3])
    # A match without supporting neighbors has a confidence of 0.
    assert 0 <= stored["confidence"].min() < 0.5 < np.median(stored["confidence"]) < stored["confidence"].max() <= 1
    assert stored["fundamental"].shape == (3, 3)
    assert Image.open(tmp_path / "p.PNG").width == 1600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "p.PNG"]


def test_match_exits_1_and_writes_files_for_rejected_pair(wam, stereo_files, tmp_path):
    Image.new("L", (300, 200), 90).save(tmp_path / "blank.png")
    output_arguments = "-o", tmp_path / "m.npz", "--plot", tmp_path / "p.png"
    result = wam("match", stereo_files[0], tmp_path / "blank.png", "--json", *output_arguments)
    assert result.code == 1
    assert result.json.items() >= {"verified": False, "geometry": None, "inliers": 0}.items()
    assert not np.load(tmp_path / "m.npz")["inliers"].any()
    assert (tmp_path / "p.png").exists()


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (make_texture(0)[10:], None),
        (make_texture(0)[:15], Rejection.IMAGE_TOO_SMALL.value),
        (np.full((240, 320), 90, np.uint8), Rejection.TOO_FEW_MATCHES.value),
    ],
    ids=["verified", "too small", "blank"],
)
def test_match_reports_rejection_reason(wam, tmp_path, pixels, expected):
    Image.fromarray(make_texture(0)).save(tmp_path / "a.png")
    Image.fromarray(pixels).save(tmp_path / "b.png")
    command = "match", tmp_path / "a.png", tmp_path / "b.png", *FAST_ARGUMENTS
    assert wam(*command, "--json").json["rejection"] == expected
    lines = wam(*command).out.splitlines()
    assert [line.split()[0] for line in lines] == REPORT_KEYS
    assert lines[2] == (f"geometry  none verified: {expected}" if expected else "geometry  homography")


def make_png_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"notes\n", "not an image"),
        (make_png_header(13000), "megapixels"),
        (make_png_header(60000), "megapixels"),
    ],
)
def test_match_error_names_unreadable_file(wam, stereo_files, tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    assert wam("match", stereo_files[0], tmp_path / "bad.png").is_input_error(tmp_path / "bad.png", expected_message)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "heic"])
def test_match_error_names_truncated_file(wam, stereo_files, tmp_path, suffix):
    import pillow_heif

    pillow_heif.register_heif_opener()
    path = tmp_path / f"truncated.{suffix}"
    Image.fromarray(make_texture(0)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert wam("match", path, stereo_files[0]).is_input_error(path)


def test_match_rejects_invalid_output_paths(wam, stereo_files, tmp_path):
    original_content = stereo_files[1].read_bytes()
    assert wam("match", *stereo_files, "--plot", stereo_files[1]).is_input_error("one of the inputs")
    assert wam("match", *stereo_files, "-o", stereo_files[1]).is_input_error("--plot")
    assert wam("match", *stereo_files, "-o", tmp_path / "no" / "m.npz").is_input_error("does not exist")
    assert wam("match", *stereo_files, "-o", tmp_path).is_input_error("is a directory")
    assert stereo_files[1].read_bytes() == original_content


def test_match_first_run_reports_compilation_and_equals_cached_run(stereo_files, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "wamcli", "match", *stereo_files, "--size", "256", "-o"]
    stderr_outputs = [
        subprocess.run([*command, tmp_path / name], capture_output=True, check=True).stderr for name in "ab"
    ]
    assert [b"Compiling" in stderr for stderr in stderr_outputs] == [True, False]
    assert np.array_equal(*(np.load(tmp_path / name)["keypoints1"] for name in "ab"))
