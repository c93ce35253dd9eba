"""`wam localize` and `wamcli.Localizer`, in a rendered room."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import wamcli
from tests.helpers import FAST_ARGUMENTS, make_texture
from tests.rendering import format_camera, format_pose, intersect_room, make_camera, save_model, save_room, save_view
from wamcli.io.poses import encode_pose, read_poses
from wamcli.localization.metrics import compute_localization_errors

pytestmark = pytest.mark.usefixtures("two_threads")

SIZE = (320, 240)
MAP_CAMERAS = {f"db/{index}.png": make_camera(10 * index - 20, SIZE) for index in range(5)}
QUERY_CAMERAS = {"query/day/a.png": make_camera(-6, SIZE), "query/night/b.png": make_camera(14, SIZE)}
UNRELATED_QUERY = "query/day/unrelated.png"


def read_result_rows(directory):
    return {row["name"]: row for row in map(json.loads, (directory / "queries.jsonl").read_text().splitlines())}


def is_near(pose, camera, max_distance=0.01):
    return compute_localization_errors(pose, camera.cam_from_world)[0] < max_distance


@pytest.fixture(scope="module")
def aachen(wam, tmp_path_factory):
    """A scene in the layout of Aachen v1.1, after one run of `wam localize`."""
    directory = tmp_path_factory.mktemp("aachen")
    for name, camera in (MAP_CAMERAS | QUERY_CAMERAS).items():
        save_view(directory / "images_upright" / name, camera)
    Image.fromarray(make_texture(1)).save(directory / "images_upright" / UNRELATED_QUERY)
    save_model(directory / "3D-models/aachen_v_1_1", MAP_CAMERAS)
    (directory / "queries").mkdir()
    for time_of_day in ("day", "night"):
        lines = [
            f"{name} {format_camera(MAP_CAMERAS['db/0.png'])}\n"
            for name in [*QUERY_CAMERAS, UNRELATED_QUERY]
            if time_of_day in name
        ]
        (directory / f"queries/{time_of_day}_time_queries_with_intrinsics.txt").write_text("".join(lines))
    (directory / "queries/ground_truth.txt").write_text(
        "".join(f"{name} {format_pose(camera)}\n" for name, camera in QUERY_CAMERAS.items())
    )
    result = wam("localize", directory, "--hloc", *FAST_ARGUMENTS)
    assert result.code == 0, result.err
    return directory


@pytest.fixture
def scene(aachen, tmp_path):
    return shutil.copytree(aachen, tmp_path / "aachen")


def test_poses_are_accurate_and_in_hloc_format(aachen):
    text = (aachen / "localization/poses.txt").read_text()
    assert [line.split()[0] for line in text.splitlines()] == ["a.png", "b.png"]
    assert (aachen / "localization/Aachen_v1_1_eval_wam.txt").read_text() == text
    for line, (name, camera) in zip(text.splitlines(), QUERY_CAMERAS.items(), strict=True):
        assert np.allclose(np.array(line.split()[1:], float), encode_pose(camera.cam_from_world), atol=0.005)
        assert np.allclose(read_result_rows(aachen / "localization")[name]["centre"], camera.position, atol=0.01)


def test_unrelated_query_fails_without_pose(aachen):
    row = read_result_rows(aachen / "localization")[UNRELATED_QUERY]
    assert (row["status"], row["pose"], row["centre"], row["inliers"]) == ("failed", None, None, 0)


def test_aachen_v1_0_layout_gives_accurate_poses(wam, scene):
    shutil.rmtree(scene / "3D-models/aachen_v_1_1")
    shutil.rmtree(scene / "localization")
    cameras = [
        f"{name} 999 {' '.join(map(str, [*encode_pose(camera.cam_from_world)[:4], *camera.position]))} 0 0"
        for name, camera in MAP_CAMERAS.items()
    ]
    point = "0 0 4 9 9 9 5 " + " ".join(f"{index} 0 0 0" for index in range(5))
    nvm_path = scene / "3D-models/aachen_cvpr2018_db.nvm"
    nvm_path.write_text("\n".join(["NVM_V3", "", "5", *cameras, "", "1", point, "", "0"]))
    (scene / "3D-models/database_intrinsics.txt").write_text(
        "".join(f"{name} {format_camera(camera)}\n" for name, camera in MAP_CAMERAS.items())
    )
    assert wam("localize", scene, *FAST_ARGUMENTS).code == 0
    poses = read_poses(scene / "localization/Aachen_eval_wam.txt", QUERY_CAMERAS)
    assert all(is_near(poses[name], camera) for name, camera in QUERY_CAMERAS.items())
    nvm_path.write_text("\n".join(["NVM_V3", "5", *cameras[:3]]))
    assert wam("localize", scene, *FAST_ARGUMENTS).is_input_error(nvm_path, "ends too early")


@pytest.mark.parametrize("name", ["db/3.png", "query/night/b.png"])
def test_missing_image_is_reported_before_any_output(wam, scene, name):
    (scene / "images_upright" / name).unlink()
    assert (
        wam("localize", scene, "-o", scene / "new", *FAST_ARGUMENTS).is_input_error(name, "missing")
        and not (scene / "new").exists()
    )


def test_query_list_accepts_any_whitespace_and_reports_invalid_line(wam, scene):
    expected, path = read_result_rows(scene / "localization"), scene / "queries/day_time_queries_with_intrinsics.txt"
    text = path.read_text()
    path.write_text("\r\n# comment\r\n" + text.replace(" ", "\t").replace("\n", " \r\n\r\n"), "utf-8-sig")
    assert wam("localize", scene, *FAST_ARGUMENTS).code == 0 and read_result_rows(scene / "localization") == expected
    path.write_text(text + "query/night/b.png PINHOLE 320 240 352\n")
    assert wam("localize", scene, *FAST_ARGUMENTS).is_input_error(f"{path}:3", "PINHOLE takes")


def test_hloc_pair_files_replace_retrieval(wam, scene):
    (scene / "retrieved.txt").write_text("query/day/a.png db/1.png\nquery/other.png db/0.png\n")
    (scene / "map.txt").write_text("db/0.png db/1.png\ndb/2.png db/1.png\n")
    assert (
        wam(
            "localize",
            scene,
            "--query-pairs",
            scene / "retrieved.txt",
            "--map-pairs",
            scene / "map.txt",
            *FAST_ARGUMENTS,
        ).code
        == 0
    )
    rows = read_result_rows(scene / "localization")
    assert [rows[name]["retrieved"] for name in QUERY_CAMERAS] == [["db/1.png"], []]


def test_hloc_export_rejects_ambiguous_names(wam, scene):
    assert wam("localize", scene, "--queries", scene / "images_upright", "--hloc").is_input_error("db/0.png", "--hloc")


def test_modified_poses_require_overwrite(wam, scene):
    (scene / "localization/poses.txt").write_text("user data")
    assert wam("localize", scene, *FAST_ARGUMENTS).is_input_error("poses.txt", "--overwrite")


def test_hold_out_scores_any_model(wam, tmp_path):
    save_model(tmp_path / "sparse/0", save_room(tmp_path / "images", [-12, -4, 0, 4, 12]))
    result = wam("localize", tmp_path, "--hold-out", 3, *FAST_ARGUMENTS)
    summary = json.loads((tmp_path / "localization/summary.json").read_text())
    assert (summary["map_photos"], summary["localized"]) == (4, 1) and summary["median_position_error"] < 0.01
    assert "100.0 / 100.0 / 100.0" in result.out
    assert read_result_rows(tmp_path / "localization")["2.png"]["camera"]["params"] == [352, 352, 160, 120]


def test_note_names_other_components_unless_model_is_given(wam, scene):
    (scene / "sparse").mkdir()
    shutil.copytree((scene / "3D-models/aachen_v_1_1").rename(scene / "sparse/0"), scene / "sparse/1")
    assert f"--model {scene / 'sparse/1'}" in wam("localize", scene, *FAST_ARGUMENTS).err
    assert "--model" not in wam("localize", scene, "--model", scene / "sparse/1", *FAST_ARGUMENTS).err


def test_localizer_reuses_map_and_estimates_intrinsics(scene, tmp_path, monkeypatch):
    monkeypatch.delattr("wamcli.localization.map_building.build_tracks")
    camera = make_camera(3, SIZE)
    save_view(tmp_path / "new.png", camera)
    save_view(tmp_path / "rotated.jpg", camera, turned=True)
    with wamcli.Localizer(scene, preset="fast", size=256, device="cpu") as localizer:
        calibrated = localizer.localize(tmp_path / "new.png", wamcli.Camera("PINHOLE", SIZE, (352, 352, 160, 120)))
        estimated = localizer.localize(tmp_path / "rotated.jpg")
        with pytest.raises(wamcli.InputError, match="stored as 240x320"):
            localizer.localize(tmp_path / "rotated.jpg", calibrated.camera)
    assert is_near(calibrated.cam_from_world, camera) and is_near(estimated.cam_from_world, camera, 0.05)
    assert estimated.camera.params[0] == pytest.approx(352, rel=0.02)


@pytest.mark.skipif("WAM_TEST_HLOC" not in os.environ, reason="needs WAM_TEST_HLOC, a path on which hloc imports")
def test_hloc_example_of_manual_runs_as_script(scene):
    manual = (Path(__file__).parents[2] / "docs/localization.md").read_text()
    (scene.parent / "example.py").write_text(manual.split("```python\n")[1].split("```")[0])
    environment = os.environ | {"PYTHONPATH": os.environ["WAM_TEST_HLOC"]}
    process = subprocess.run([sys.executable, "example.py"], cwd=scene.parent, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    poses = read_poses(scene.parent / "out/poses.txt", QUERY_CAMERAS)
    assert all(is_near(poses[name], camera) for name, camera in QUERY_CAMERAS.items())
    query, map_name = (scene / "localization/hloc/pairs.txt").read_text().split()[:2]
    with h5py.File(next((scene.parent / "out").glob("matches-wam*.h5"))) as file:
        group = file[f"{query.replace('/', '-')}/{map_name.replace('/', '-')}"]
        first, second = group["keypoints0"][()], group["keypoints1"][()]
    errors = MAP_CAMERAS[map_name].project(intersect_room(QUERY_CAMERAS[query], first)[0])[0] - second
    assert len(errors) > 200 and np.median(np.linalg.norm(errors, axis=1)) < 0.2
