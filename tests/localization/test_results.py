"""Reruns of `wam localize`: accumulated results, masks, rescaled models and a corrupt map."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import wamcli
from tests.helpers import FAST_ARGUMENTS, make_texture
from tests.rendering import make_camera, save_model, save_room, save_view

SIZE = (240, 180)


@pytest.fixture(scope="module")
def localized_scene(wam, tmp_path_factory):
    scene = tmp_path_factory.mktemp("scene")
    save_model(scene / "sparse/0", save_room(scene / "images", [-12, -4, 4, 12], SIZE))
    save_view(scene / "queries/first.png", make_camera(-7, SIZE))
    save_view(scene / "second.png", make_camera(7, SIZE))
    assert wam("localize", scene, *FAST_ARGUMENTS).code == 0
    return scene


@pytest.fixture
def scene(localized_scene, tmp_path):
    return shutil.copytree(localized_scene, tmp_path / "scene")


def read_pose_lines(directory):
    return {line.split()[0]: line for line in (directory / "poses.txt").read_text().splitlines()}


def test_results_accumulate_by_name_and_survive_failed_query(wam, scene):
    output_directory, expected = scene / "localization", read_pose_lines(scene / "localization")
    Image.fromarray(make_texture(1, *SIZE)).save(scene / "unrelated.png")
    assert wam("localize", scene, "--queries", scene / "unrelated.png", *FAST_ARGUMENTS).code == 1
    assert read_pose_lines(output_directory) == expected
    for _ in range(2):
        assert wam("localize", scene, "--queries", scene / "second.png", *FAST_ARGUMENTS).code == 0
    assert list(read_pose_lines(output_directory)) == ["first.png", "second.png"]
    assert read_pose_lines(output_directory)["first.png"] == expected["first.png"]
    rows = map(json.loads, (output_directory / "queries.jsonl").read_text().splitlines())
    assert [row["status"] for row in rows] == ["localized", "failed", "localized"]


def test_results_of_another_model_are_moved(wam, scene):
    output_directory, expected = scene / "localization", read_pose_lines(scene / "localization")
    result = wam("localize", scene, "--hold-out", 3, *FAST_ARGUMENTS)
    assert result.code == 0 and str(output_directory / "wam-files/stale/1") in result.err
    assert (
        list(read_pose_lines(output_directory)) == ["2.png"]
        and read_pose_lines(output_directory / "wam-files/stale/1") == expected
    )


def test_input_is_never_replaced(wam, scene):
    poses = scene / "localization/poses.txt"
    assert wam("localize", scene, "--truth", poses, "--overwrite", *FAST_ARGUMENTS).is_input_error(
        poses, "one of the inputs"
    )


@pytest.mark.parametrize("start", [0, 5000])
def test_corrupt_map_is_rebuilt(wam, scene, start):
    path, expected = scene / "localization/wam-files/map.npz", read_pose_lines(scene / "localization")
    path.write_bytes(path.read_bytes()[:start].ljust(path.stat().st_size, b"\0"))
    assert wam("localize", scene, *FAST_ARGUMENTS).code == 0 and read_pose_lines(scene / "localization") == expected


def test_model_of_larger_images_is_scaled(wam, scene, tmp_path):
    cameras = {f"{index}.png": make_camera(8 * index - 12, (720, 540)) for index in range(4)}
    save_model(tmp_path / "large", cameras)
    result = wam("localize", scene, "--model", tmp_path / "large", "--json", *FAST_ARGUMENTS)
    assert "from 720x540 to 240x180" in result.err
    np.testing.assert_allclose(result.json["centre"], make_camera(-7, SIZE).position, atol=0.05)
    with pytest.warns(UserWarning, match="scaled"):
        wamcli.Localizer(scene, model=tmp_path / "large", preset="fast", size=256, device="cpu").close()


@pytest.mark.parametrize("mask_directory_name", ["masks", "elsewhere"])
def test_map_uses_masks_of_its_model(wam, scene, mask_directory_name):
    mask_directory = scene / mask_directory_name
    mask_directory.mkdir()
    for index in range(4):
        Image.fromarray(np.tile(np.arange(240) >= 100, (180, 1))).save(mask_directory / f"{index}.bmp")
    if mask_directory_name != "masks":
        assert wam("colmap-import", scene, "--map", "--masks", mask_directory, "--overwrite", *FAST_ARGUMENTS).code == 0
    assert wam("localize", scene, *FAST_ARGUMENTS).code == 0
    assert np.load(scene / "localization/wam-files/map.npz")["keypoints"][:, 0].min() > 99
