"""The three published protocols, on small synthetic datasets in the layout of the real downloads."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture
from tests.rendering import make_camera, render_view
from wamcli.evaluation import protocols
from wamcli.evaluation.datasets import read_hpatches_pairs, read_megadepth_pairs, read_scannet_pairs
from wamcli.evaluation.methods import WamMethod
from wamcli.evaluation.pose import compute_epipolar_precision
from wamcli.geometry import transform_points, warp_image
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.matcher import Matcher

CAMERAS = [make_camera(degrees, (640, 480)) for degrees in (-10, 2, 12)]
INTRINSICS = np.array([[704, 0, 319.5], [0, 704, 239.5], [0, 0, 1]])
POSES = [np.r_[camera.cam_from_world, [[0, 0, 0, 1]]] for camera in CAMERAS]
HOMOGRAPHY = np.array([[1.4, 0.1, 5], [-0.05, 1.5, 9], [1e-4, 0, 1]])


def save_image(path, pixels, size=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize(size or pixels.shape[1::-1]).save(path)


@pytest.fixture(scope="module")
def datasets_root(tmp_path_factory):
    datasets_root = tmp_path_factory.mktemp("datasets")
    paths = [f"Undistorted_SfM/0015/images/{index}.jpg" for index in range(3)]
    scene = datasets_root / "scannet/scannet_test_1500/scene0707_00"
    (scene / "pose").mkdir(parents=True)
    for index, (camera, pose) in enumerate(zip(CAMERAS, POSES, strict=True)):
        save_image(datasets_root / "megadepth" / paths[index], pixels := render_view(camera, (640, 480))[0])
        save_image(scene / "color" / f"{15 * index}.jpg", pixels, (1296, 968))
        np.savetxt(scene / "pose" / f"{15 * index}.txt", np.linalg.inv(pose))

    (index_directory := datasets_root / "megadepth/assets/megadepth_test_1500_scene_info").mkdir(parents=True)
    columns = {"image_paths": paths, "depth_paths": paths, "intrinsics": [INTRINSICS] * 3, "poses": POSES}
    arrays = {key: np.array([None, *values], object) for key, values in columns.items()}
    arrays["pair_infos"] = [((1, 2), 0.3, None), ((3, 2), 0.2, None), ((1, 3), 0.1, None)]
    (index_directory / "0015_0.1_0.3.npz").write_bytes(pickle.dumps(arrays))
    (index_directory / "megadepth_test_1500.txt").write_text("0015_0.1_0.3\n")

    (datasets_root / "scannet/assets").mkdir()
    np.savez(datasets_root / "scannet/assets/test.npz", name=np.array([[707, 0, 0, 15], [707, 0, 30, 0]], np.uint16))
    np.savez(datasets_root / "scannet/assets/intrinsics.npz", scene0707_00=INTRINSICS)

    for name in ("v_wall", "v_talent"):
        directory = datasets_root / "hpatches/hpatches-sequences-release" / name
        save_image(directory / "1.ppm", make_texture(0, 330, 250))
        save_image(directory / "2.ppm", warp_image(make_texture(0, 330, 250), HOMOGRAPHY, (450, 400)))
        np.savetxt(directory / "H_1_2", HOMOGRAPHY)
    return datasets_root


@pytest.mark.parametrize("arguments", [("--size", 320), ("--sift",), FAST_ARGUMENTS], ids=["paper", "sift", "fast"])
@pytest.mark.parametrize(("name", "pair_count"), [("megadepth", 3), ("scannet", 2), ("hpatches", 1)])
def test_eval_scores_published_dataset(wam, datasets_root, tmp_path, name, pair_count, arguments):
    report = wam("eval", name, datasets_root / name, "-o", tmp_path, "--json", *arguments).json
    assert report["pairs"] == pair_count and report["auc"]["10"] > 80 and report.get("precision", 100) > 80
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".jsonl", ".png"]


def test_eval_shows_published_aucs_for_each_size(wam, datasets_root, tmp_path):
    result = wam(
        "eval", "megadepth", datasets_root / "megadepth", "-o", tmp_path, "--sift", "--size", 480, "--size", 640
    )
    rows = [line.split()[2:] for line in result.out.splitlines() if line.startswith("published: WAM")]
    assert rows == [["55.9", "71.2", "82.4"], ["63.7", "76.7", "86.3"]] and len(list(tmp_path.glob("*.jsonl"))) == 2


def test_eval_resumes_with_identical_errors(wam, datasets_root, tmp_path):
    command = "eval", "megadepth", datasets_root / "megadepth", "-o", tmp_path, "--json", *FAST_ARGUMENTS
    expected_rows = wam(*command).json["errors"]
    (path,) = tmp_path.glob("*.jsonl")
    path.write_text(json.dumps(expected_rows[0]) + "\n" + json.dumps(expected_rows[1])[:30])
    resumed_rows = wam(*command).json["errors"]
    assert resumed_rows[0] == expected_rows[0] and resumed_rows[1]["seconds"] != expected_rows[1]["seconds"]
    assert [row["error"] for row in resumed_rows] == [row["error"] for row in expected_rows]
    assert list(map(json.loads, path.read_text().splitlines())) == resumed_rows


def test_protocols_give_network_published_input_shapes(datasets_root, monkeypatch):
    matcher, input_shapes = Matcher(preset="paper", size=96, device="cpu"), []
    encode = matcher.engine.network.encode
    monkeypatch.setattr(matcher.engine.network, "encode", lambda x: input_shapes.append(x.shape[1:3]) or encode(x))
    protocols.make_megadepth_protocol(96).match(
        read_megadepth_pairs(datasets_root / "megadepth", None)[0], WamMethod(matcher)
    )
    protocols.make_scannet_protocol(96).match(
        read_scannet_pairs(datasets_root / "scannet", None)[0], WamMethod(matcher)
    )
    protocols.make_hpatches_protocol(96).match(read_hpatches_pairs(datasets_root / "hpatches")[0], WamMethod(matcher))
    assert input_shapes == [(96, 96)] * 2 + [(72, 96)] * 2 + [(120, 120)] * 2


def test_hpatches_protocol_scores_top_matches_in_resized_pixels(datasets_root):
    [pair] = read_hpatches_pairs(datasets_root / "hpatches")
    points0 = np.random.default_rng(0).uniform(0, 480, (4000, 2))
    points1 = transform_points(HOMOGRAPHY, points0 * [330 / 632, 250 / 480]) * [536 / 450, 480 / 400] + [2, 0]
    points1[:3000] += 50
    matches = Correspondences.from_points(points0, points1, np.arange(4000.0))
    assert protocols.make_hpatches_protocol(480).score(pair, matches)["error"] == pytest.approx(2, abs=1e-3)


def test_compute_epipolar_precision_counts_matches_within_threshold(datasets_root):
    pair = read_megadepth_pairs(datasets_root / "megadepth", None)[0]
    points0, points1 = (
        camera.project(np.array([[0, 0, 3.0], [0.5, 0.2, 4], [0.3, 0, 3.5]]))[0] for camera in CAMERAS[:2]
    )
    assert compute_epipolar_precision(
        pair, points0, points1 + np.array([[0, 0], [0, 3], [0, 7]]), 1e-4
    ) == pytest.approx(2 / 3)


def test_eval_error_names_missing_index(wam, datasets_root):
    assert wam("eval", "scannet", datasets_root / "scannet/scannet_test_1500").is_input_error("test.npz", "--index")
