"""Split a training directory into shards that are small enough to upload with one short GPU job each.

    python -m scripts.gpu_pack TRAINING_DIRECTORY [--megabytes 42] [--depth wam-depth]

Shards are filled in order of usefulness: held-out scenes, internet collections, other labeled scenes, aligned images,
images with depth, and single images. Large files are re-encoded as WebP under their original names. Labeled images
include their stereo depth, which is computed if the --depth directory lacks it.
"""

import argparse
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from scripts.packed_depth import pack_depth
from wamcli.io.discovery import find_images
from wamcli.io.images import read_image
from wamcli.training.images import MAX_LONG_SIDE_PIXELS
from wamcli.training.labels import load_labels
from wamcli.training.posed_scene import PosedScene

PROJECT_DIRECTORY = Path(__file__).parents[1]
MIN_REENCODED_BYTES = 70_000


class FileGroup(NamedTuple):
    """Files that are usable only together, and therefore go into one shard."""

    paths: list[Path]
    scene: PosedScene | None = None


def find_file_groups(root: Path, label_directory: Path, depth_directory: Path) -> list[FileGroup]:
    """Return the groups whose files all exist, in order of usefulness."""
    scenes = [PosedScene(root, load_labels(path), depth_directory) for path in sorted(label_directory.rglob("*.npz"))]
    scenes.sort(key=lambda scene: not scene.labels.is_internet_collection)
    depth_paths_by_stem: dict[Path, list[Path]] = {}
    for path in find_images(root / "depth"):
        depth_paths_by_stem.setdefault(path.with_suffix(""), []).append(path)
    single_paths = find_images(root / "photos")
    groups = [
        *(FileGroup([root / name for name in scene.labels.image_names], scene) for scene in scenes),
        *(FileGroup(find_images(directory)) for directory in sorted((root / "aligned").iterdir())),
        *(FileGroup(paths) for paths in depth_paths_by_stem.values() if len(paths) == 2),
        *(FileGroup([single_paths[index]]) for index in np.random.default_rng(0).permutation(len(single_paths))),
    ]
    held_out_names = set((label_directory / "held-out.txt").read_text().split())
    complete_groups = [group for group in groups if all(path.exists() for path in group.paths)]
    return sorted(complete_groups, key=lambda group: held_out_names.isdisjoint(group.paths[0].parts))


def compress_image(path: Path) -> bytes:
    if path.stat().st_size < MIN_REENCODED_BYTES or path.parents[1].name == "depth":
        return path.read_bytes()
    buffer = io.BytesIO()
    Image.fromarray(read_image(path, MAX_LONG_SIDE_PIXELS).pixels).save(buffer, "WEBP", quality=72)
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--megabytes", type=float, default=42)
    parser.add_argument("--output", type=Path, default=PROJECT_DIRECTORY / "pack")
    parser.add_argument("--depth", type=Path, default=PROJECT_DIRECTORY / "wam-depth")
    arguments = parser.parse_args()
    arguments.output.mkdir()
    shard_count, remaining_bytes = 0, 0
    with ThreadPoolExecutor() as pool:
        for paths, scene in find_file_groups(arguments.root, PROJECT_DIRECTORY / "labels", arguments.depth):
            names = [Path("photos", path.relative_to(arguments.root)) for path in paths]
            contents = list(pool.map(compress_image, paths))
            if scene:
                names += [Path("depth", f"{scene.compute_depth_key(index)}.npz") for index in range(len(paths))]
                contents += [pack_depth(view.inverse_depth) for view in pool.map(scene.load_view, range(len(paths)))]
            group_bytes = sum(map(len, contents))
            if group_bytes > remaining_bytes:
                shard_count, remaining_bytes = shard_count + 1, arguments.megabytes * 2**20
            remaining_bytes -= group_bytes
            for name, content in zip(names, contents, strict=True):
                output_path = arguments.output / str(shard_count) / name
                output_path.parent.mkdir(parents=True, exist_ok=True)
                output_path.write_bytes(content)
    print(f"{arguments.output}: {shard_count} shards, {len(find_images(arguments.output))} images")


if __name__ == "__main__":
    main()
