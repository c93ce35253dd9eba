"""`wam colmap-import` compared with COLMAP's SIFT with exhaustive matching.

    python -m benchmarks.scenes SCENE... [--every 4] [--only wam|sift] [--no-map] [--sample PAIRS]

Times include start-up but not mapping. With --sample, SIFT matches that many random pairs, and its time is
extrapolated to all pairs. A scene with `reference/` is also scored.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pycolmap
from PIL import Image

from wamcli.colmap.model import SparseModel, read_model
from wamcli.evaluation.metrics import compute_auc
from wamcli.evaluation.scene import compute_scene_errors
from wamcli.io.discovery import find_images
from wamcli.io.images import read_image


def run_wam(directory: Path, builds_model: bool) -> tuple[dict[str, float], list[SparseModel]]:
    command, start_time = [sys.executable, "-m", "wamcli", "colmap-import", directory, "-q"], time.perf_counter()
    usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
    cost = {"seconds": time.perf_counter() - start_time, "core_seconds": usage.ru_utime + usage.ru_stime}
    if builds_model:
        subprocess.run([*command, "--map"], stdout=subprocess.DEVNULL)
    return cost | {"GiB": usage.ru_maxrss / 2**20}, list(map(read_model, directory.glob("sparse/0")))


def run_sift(
    directory: Path,
    mapper_options: dict[str, Any] | None,
    sample_size: int | None = None,
    camera_model: str | None = None,
    thread_count: int = -1,
) -> tuple[dict[str, float], list[SparseModel]]:
    """Return the cost of extraction and matching, and the models, largest first; none if `mapper_options` is None."""

    def read_clocks() -> list[float]:
        return [time.perf_counter(), time.process_time()]

    database_path, image_directory, extrapolation_factor, start_time = (
        directory / "sift.db",
        directory / "images",
        1.0,
        read_clocks(),
    )
    threads, reader_options = {"num_threads": thread_count}, {"camera_model": camera_model} if camera_model else {}
    pycolmap.extract_features(database_path, image_directory, reader_options=reader_options, extraction_options=threads)
    extraction_time = read_clocks()
    if sample_size:
        pairs = list(itertools.combinations(sorted(path.name for path in image_directory.iterdir()), 2))
        (directory / "pairs.txt").write_text("\n".join(map(" ".join, random.Random(0).sample(pairs, sample_size))))
        pycolmap.match_image_pairs(database_path, threads, pairing_options={"match_list_path": directory / "pairs.txt"})
        extrapolation_factor = len(pairs) / sample_size
    else:
        pycolmap.match_exhaustive(database_path, threads)
    durations = (
        middle - start + extrapolation_factor * (end - middle)
        for start, middle, end in zip(start_time, extraction_time, read_clocks(), strict=True)
    )
    cost = dict(zip(("seconds", "core_seconds"), durations, strict=True))
    if mapper_options is None:
        return cost, []
    options = {"random_seed": 0} | threads | mapper_options
    models = pycolmap.incremental_mapping(database_path, image_directory, directory, options).values()
    return cost, sorted(map(SparseModel.from_pycolmap, models), key=lambda model: -len(model.names))


def format_result(result: dict[str, Any]) -> str:
    return json.dumps({key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--only", choices=["wam", "sift"])
    parser.add_argument("--no-map", dest="map", action="store_false")
    parser.add_argument("--sample", type=int)
    arguments = parser.parse_args()
    pycolmap.logging.minloglevel = 3
    for scene, method in itertools.product(arguments.scenes, [arguments.only] if arguments.only else ["wam", "sift"]):
        with tempfile.TemporaryDirectory() as directory:
            (image_directory := Path(directory, "images")).mkdir()
            for path in (image_paths := find_images(scene / "images")[:: arguments.every]):
                if path.suffix == ".webp":  # COLMAP cannot read it.
                    Image.fromarray(read_image(path).pixels).save(
                        image_directory / f"{path.stem}.png", compress_level=1
                    )
                else:
                    (image_directory / path.name).symlink_to(path.resolve())
            cost, models = (
                run_wam(Path(directory), arguments.map)
                if method == "wam"
                else run_sift(Path(directory), {"min_model_size": 2} if arguments.map else None, arguments.sample)
            )
        result = {"scene": scene.name, "method": method, "photos": len(image_paths), "registered": 0, **cost}
        for model in models[:1]:
            result |= {"registered": len(model.names), "points": len(model.points)}
            result |= {"track": model.mean_track_length, "error": model.reprojection_error}
            if (scene / "reference").is_dir():
                reference, names = read_model(scene / "reference"), {path.name for path in image_paths}
                reference = reference.select_images(
                    [index for index, name in enumerate(reference.names) if name in names]
                )
                result["auc5"] = compute_auc(compute_scene_errors(model, reference), 5)
        print(format_result(result), flush=True)


if __name__ == "__main__":
    main()
