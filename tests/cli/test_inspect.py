import pytest
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture
from wamcli.matching.results import Rejection


@pytest.mark.parametrize(("preset", "is_same_scene"), [("balanced", False), ("paper", True)])
def test_inspect_writes_figures_for_verified_and_rejected_pairs(wam, tmp_path, preset, is_same_scene):
    paths = tmp_path / "$a_.png", tmp_path / "b.png"
    for path, pixels in zip(paths, (make_texture(0), make_texture(0 if is_same_scene else 1)[10:]), strict=True):
        Image.fromarray(pixels).save(path)
    report = wam("inspect", *paths, "-o", tmp_path / "out", "--preset", preset, "--size", 256, "--json").json
    assert report["verified"] == is_same_scene and report["steps"][0]["step"] == "coarse"
    assert report["rejection"] in ([None] if is_same_scene else [rejection.value for rejection in Rejection])
    assert sorted(report["pictures"]) == sorted(map(str, (tmp_path / "out").iterdir())) and len(report["pictures"]) == 6


def test_inspect_prints_rejection_reason(wam, tmp_path, monkeypatch):
    monkeypatch.setattr("wamcli.visualization.inspection.write_inspection_figures", lambda *_arguments: [])
    Image.fromarray(make_texture(0)).save(tmp_path / "a.png")
    Image.fromarray(make_texture(0, 320, 15)).save(tmp_path / "b.png")
    result = wam("inspect", tmp_path / "a.png", tmp_path / "b.png", "-o", tmp_path, *FAST_ARGUMENTS)
    assert result.code == 0 and f"Not verified: {Rejection.IMAGE_TOO_SMALL.value}" in result.out.splitlines()


def test_inspect_rejects_point_outside_image(wam, stereo_files, tmp_path):
    assert wam("inspect", *stereo_files, "-o", tmp_path, "--point", "9999,1").is_input_error("--point", "741x500")


def test_inspect_requires_overwrite_for_unsigned_figure(wam, stereo_files, tmp_path):
    Image.fromarray(make_texture(0)).save(tmp_path / "steps.png")
    assert wam("inspect", *stereo_files, "-o", tmp_path).is_input_error("steps.png", "--overwrite")
