import shutil

import numpy as np
import pytest

from wamcli.evaluation.pose import read_pose_set

# The stereo pair's calibration, from scikit-image's documentation.
LEFT_INTRINSICS, RIGHT_INTRINSICS = ([994.978, 0, cx, 0, 994.978, 254.877, 0, 0, 1] for cx in (311.193, 342.279))
RIGHT_FROM_LEFT = [1, 0, 0, -0.193, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]
CALIBRATION_FIELDS = [str(value) for value in (0, 0, *LEFT_INTRINSICS, *RIGHT_INTRINSICS, *RIGHT_FROM_LEFT)]


@pytest.fixture
def pair_list_path(stereo_files, tmp_path):
    (tmp_path / "bike" / "images").mkdir(parents=True)
    for image_path in stereo_files:
        shutil.copy(image_path, tmp_path / "bike" / "images")
    path = tmp_path / "bike" / "pairs.txt"
    path.write_text(" ".join([stereo_files[0].name, stereo_files[1].name, *CALIBRATION_FIELDS]) + "\n", "utf-8")
    return path


def test_eval_pose_scores_stereo_pair(wam, pair_list_path):
    report = wam("eval", "pose", pair_list_path.parents[1], "--json").json
    assert list(report["auc"]) == ["5", "10", "20"]
    assert report["auc"]["5"] > 90
    assert report["scenes"]["bike"]["pairs"] == 1
    assert "PoseLib" in wam("eval", "pose", pair_list_path.parent, "--preset", "fast").out


@pytest.mark.parametrize("seed", range(10))
def test_read_pose_set_accepts_whitespace_bom_and_comments(pair_list_path, seed):
    rng, (expected,) = np.random.default_rng(seed), read_pose_set(pair_list_path.parent)
    separator = rng.choice(["\t", "   ", " "])
    line_ending = rng.choice(["\r\n", "\n\n", "\r", " \n"])
    prefix = rng.choice(["\ufeff", "\n", ""])
    line = separator.join([*(path.name for path in expected.images), *CALIBRATION_FIELDS])
    pair_list_path.write_bytes(f"{prefix}{line}{line_ending}# a comment{line_ending}{line}".encode())
    _, pair = read_pose_set(pair_list_path.parent)
    assert pair.images == expected.images
    assert np.array_equal(pair.intrinsics, expected.intrinsics)
    assert np.array_equal(pair.second_from_first, expected.second_from_first)


@pytest.mark.parametrize(
    ("valid_text", "invalid_text"),
    [("right", "missing"), ("994.978", "994,978"), ("-0.193", "nan"), (" 0 0 1\n", "\n")],
)
def test_eval_pose_reports_location_of_invalid_line(wam, pair_list_path, valid_text, invalid_text):
    pair_list_path.write_text("\n" + pair_list_path.read_text("utf-8").replace(valid_text, invalid_text), "utf-8")
    assert wam("eval", "pose", pair_list_path.parent).is_input_error("pairs.txt:2")
