"""MegaDepth's index files, in the format of LoFTR. They contain pickles, which are read without executing code."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from wamcli.errors import InputError
from wamcli.evaluation.pose import PosePair
from wamcli.io.text import read_data_lines

_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return super().find_class(module, name)


def _read_npy(file: IO[bytes]) -> np.ndarray:
    major_version, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    _, _, dtype = read_header(file)
    if dtype.hasobject:
        return _ArrayUnpickler(file).load()
    file.seek(0)
    return np.lib.format.read_array(file)


def _read_arrays(path: Path) -> dict[str, Any]:
    """Some distributed copies are `.npz` archives, and others are plain pickles with that suffix."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return dict(_ArrayUnpickler(file).load())
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): _read_npy(archive.open(name)) for name in archive.namelist()}


@dataclass(frozen=True, kw_only=True)
class SceneIndex:
    """One scene. The arrays other than `pairs` have an entry for each image."""

    name: str
    root: Path
    image_paths: np.ndarray  # relative to root
    depth_paths: np.ndarray  # relative to root
    intrinsics: np.ndarray  # 3x3 each
    cam_from_world: np.ndarray  # 4x4 each
    pairs: np.ndarray  # (n, 2): the indices of overlapping images

    def make_pose_pair(self, pair_index: int) -> PosePair:
        index0, index1 = self.pairs[pair_index]
        images = self.root / self.image_paths[index0], self.root / self.image_paths[index1]
        intrinsics = np.array([self.intrinsics[index0], self.intrinsics[index1]], float)
        second_from_first = self.cam_from_world[index1] @ np.linalg.inv(self.cam_from_world[index0])
        return PosePair(self.name, images, intrinsics, second_from_first[:3])


def _read_scene_index(root: Path, path: Path) -> SceneIndex:
    try:
        arrays = _read_arrays(path)
        pairs = [image_indices for image_indices, overlap, *_ in arrays["pair_infos"] if overlap > 0]
        return SceneIndex(
            name=path.stem,
            root=root,
            image_paths=arrays["image_paths"],
            depth_paths=arrays["depth_paths"],
            intrinsics=arrays["intrinsics"],
            cam_from_world=arrays["poses"],
            pairs=np.array(pairs, int).reshape(-1, 2),
        )
    except (pickle.UnpicklingError, zipfile.BadZipFile, EOFError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path}: not a MegaDepth index file ({error})") from error


def read_scene_indices(root: Path, list_path: Path, index_directory: Path) -> list[SceneIndex]:
    """Read the files in `index_directory` that `list_path` names, skipping scenes without overlapping pairs.

    The image and depth paths in those files are relative to `root`.
    """
    paths = [index_directory / f"{line.removesuffix('.npz')}.npz" for _, line in read_data_lines(list_path)]
    scenes = [scene for path in paths if len((scene := _read_scene_index(root, path)).pairs)]
    if not scenes:
        raise InputError(f"{list_path}: names no index file with overlapping pairs")
    return scenes
