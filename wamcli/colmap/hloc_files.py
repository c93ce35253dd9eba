"""hloc's feature, match and pair files. Keypoints are pre-EXIF, with the top-left pixel center at (0, 0)."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from wamcli.errors import InputError
from wamcli.geometry import transform_points
from wamcli.io.image_records import ImageRecord


def _to_hloc_key(name: str) -> str:
    return name.replace("/", "-")


def check_image_names(names: Iterable[str]) -> None:
    """Raise InputError if an image name contains whitespace, or two names have the same hloc key."""
    names_by_key: dict[str, str] = {}
    for name in names:
        if len(name.split()) != 1 or name != name.strip():
            raise InputError(f"{name}: hloc's pair files do not support names with spaces; rename it, or omit --hloc")
        if (key := _to_hloc_key(name)) in names_by_key:
            raise InputError(f"{name}: has the same hloc key as {names_by_key[key]}; rename one, or omit --hloc")
        names_by_key[key] = name


@contextmanager
def _create_hdf5_file(path: Path) -> Iterator[h5py.File]:
    """Write through a Python stream: on a full disk, HDF5's default file driver crashes the process."""
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        yield file


def write_hloc_files(
    output_directory: Path,
    keypoints: Iterable[tuple[ImageRecord, np.ndarray]],
    matches: Iterable[tuple[Sequence[str], np.ndarray]],
) -> None:
    """Write features.h5, matches.h5 and pairs.txt.

    `keypoints` yields each image's (k, 2) upright points; `matches` yields two image names and (n, 2) keypoint indices.
    """
    keypoint_counts, pair_lines = {}, []
    with _create_hdf5_file(output_directory / "features.h5") as file:
        for record, points in keypoints:
            group, keypoint_counts[record.name] = file.create_group(record.name), len(points)
            group["keypoints"] = transform_points(record.metadata.stored_from_upright, points).astype(np.float32)
            group["image_size"] = record.metadata.stored_size
    with _create_hdf5_file(output_directory / "matches.h5") as file:
        for (name0, name1), keypoint_indices in matches:
            matches0 = np.full(keypoint_counts[name0], -1, np.int32)
            matches0[keypoint_indices[:, 0]] = keypoint_indices[:, 1]
            group = file.create_group(f"{_to_hloc_key(name0)}/{_to_hloc_key(name1)}")
            group["matches0"], group["matching_scores0"] = matches0, (matches0 >= 0).astype(np.float16)
            pair_lines.append(f"{name0} {name1}\n")
    (output_directory / "pairs.txt").write_text("".join(pair_lines), "utf-8")
