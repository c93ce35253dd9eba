"""Reading the pairs of a dataset. The published ones are found in the directory layout of their downloads."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from wamcli.errors import InputError
from wamcli.evaluation.dataset_kinds import DatasetKind
from wamcli.evaluation.homography import HomographyPair, read_homography_set
from wamcli.evaluation.megadepth import read_scene_indices
from wamcli.evaluation.pose import PosePair, read_pose_set
from wamcli.io.images import check_image
from wamcli.io.text import read_matrix

EvaluationPair = PosePair | HomographyPair
_MEGADEPTH_LIST_NAME = "megadepth_test_1500.txt"
_SKIPPED_HPATCHES_SEQUENCES = (
    *("i_contruction", "i_crownnight", "i_dc", "i_pencils", "i_whitebuilding"),
    *("v_artisans", "v_astronautis", "v_talent"),
)


def _find_parent_directory(directory: Path, pattern: str, hint: str) -> Path:
    """Return the parent of the first match of `pattern` in `directory`, or up to two levels below it."""
    for prefix in ("", "*/", "*/*/"):
        if paths := sorted(directory.glob(prefix + pattern)):
            return paths[0].parent
    raise InputError(f"{directory}: contains no {pattern}; {hint}")


def read_megadepth_pairs(directory: Path, index_directory: Path | None) -> list[PosePair]:
    root = _find_parent_directory(directory, "Undistorted_SfM", "pass the directory of MegaDepth-1500")
    index_directory = _find_parent_directory(
        index_directory or directory,
        _MEGADEPTH_LIST_NAME,
        "pass LoFTR's assets/megadepth_test_1500_scene_info as --index",
    )
    scenes = read_scene_indices(root, index_directory / _MEGADEPTH_LIST_NAME, index_directory)
    return [scene.make_pose_pair(pair_index) for scene in scenes for pair_index in range(len(scene.pairs))]


def _read_scannet_index(index_directory: Path) -> list[tuple[str, list[int], np.ndarray]]:
    """Return each pair's scene name, its two frame IDs, and the scene's 3x3 intrinsics for 640x480 images."""
    try:
        with (
            np.load(index_directory / "test.npz") as pair_list,
            np.load(index_directory / "intrinsics.npz") as intrinsics,
        ):
            rows = [(f"scene{scene:04d}_{scan:02d}", frames) for scene, scan, *frames in pair_list["name"].tolist()]
            return [(scene, [frame0, frame1], intrinsics[scene].astype(float)) for scene, (frame0, frame1) in rows]
    except (ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        message = f"{index_directory}: test.npz and intrinsics.npz are not ScanNet-1500's index ({error})"
        raise InputError(message) from error


def read_scannet_pairs(directory: Path, index_directory: Path | None) -> list[PosePair]:
    root = _find_parent_directory(directory, "scene????_??", "pass the directory of ScanNet-1500")
    index_directory = _find_parent_directory(
        index_directory or directory, "test.npz", "pass LoFTR's assets/scannet_test_1500 as --index"
    )
    pairs = []
    for scene, frames, intrinsics in _read_scannet_index(index_directory):
        path0, path1 = (root / scene / "color" / f"{frame}.jpg" for frame in frames)
        world_from_first, world_from_second = (
            read_matrix(root / scene / "pose" / f"{frame}.txt", 4) for frame in frames
        )
        second_from_first = np.linalg.inv(world_from_second) @ world_from_first
        pairs.append(PosePair(scene, (path0, path1), np.array([intrinsics] * 2), second_from_first[:3]))
    return pairs


def read_hpatches_pairs(directory: Path) -> list[HomographyPair]:
    root = _find_parent_directory(directory, "*/H_1_2", "pass the directory hpatches-sequences-release").parent
    return [pair for pair in read_homography_set(root) if pair.scene not in _SKIPPED_HPATCHES_SEQUENCES]


def read_dataset(kind: DatasetKind, directory: Path, index_directory: Path | None = None) -> Sequence[EvaluationPair]:
    """Return the pairs in `directory`. Raise InputError if there are none, or if one of their images is unreadable."""
    if index_directory and not kind.has_index_files:
        raise InputError("--index applies only to megadepth and scannet")
    pairs: Sequence[EvaluationPair]
    match kind.name:
        case "pose":
            pairs = read_pose_set(directory)
        case "homography":
            pairs = read_homography_set(directory)
        case "megadepth":
            pairs = read_megadepth_pairs(directory, index_directory)
        case "scannet":
            pairs = read_scannet_pairs(directory, index_directory)
        case "hpatches":
            pairs = read_hpatches_pairs(directory)
    if not pairs:
        raise InputError(f"{directory}: contains no pairs of the {kind.name} protocol")
    for path in dict.fromkeys(path for pair in pairs for path in pair.images):
        check_image(path)
    return pairs
