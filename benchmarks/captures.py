"""Whether `wam colmap-import --map` and COLMAP's SIFT build right models of ordinary captures, with default options.

    python -m benchmarks.captures DIR -o OUT [--only wam|sift] [--names NAME...] [--sift-threads COUNT]

`benchmarks.capture_generator` writes DIR. A rerun with the same OUT reuses wam's matches. Every model is scored.

Silently wrong: exit code 0, with a model that
- joins different groups, or is of a pure rotation; or
- has a median error over all pairs above 2 degrees of rotation or 5 of signed direction; or
- has an image whose own pairs' median error is above 10 degrees of rotation or 30 of signed direction; or
- violates a constraint that a capture has in place of poses: each step within 45 degrees of the optical axis, each
  turn within 2 degrees, each focal length within 10 %, or the camera model.
Right: not wrong, and at least 90 % of each group is registered in one model; or exit code 1 for a pure rotation.
Honestly failed: anything else. For SIFT, no model counts as exit code 1.

A pair whose true baseline is at most 2 % of its group's median has no direction error. AUC@5 is over all pairs within
groups, with signed directions; a pair that is in no model fails. `registered` sums each group's largest model.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pycolmap

from benchmarks.capture_format import Capture
from benchmarks.capture_verdict import VERDICTS, score_models
from benchmarks.scenes import format_result, run_sift
from wamcli.colmap.model import SparseModel, read_model


def reconstruct_with_wam(directory: Path, capture: Capture, output_directory: Path) -> tuple[int, list[SparseModel]]:
    """Return the exit code and the models. wam's stdout and stderr are saved beside `output_directory`."""
    command = [sys.executable, "-m", "wamcli", "colmap-import", directory, "-o", output_directory, "--map", "--json"]
    command += ["--camera-model", capture.camera_model] if capture.camera_model else []
    with open(f"{output_directory}.json", "wb") as stdout, open(f"{output_directory}.log", "wb") as stderr:
        exit_code = subprocess.run(command, stdout=stdout, stderr=stderr).returncode
    return exit_code, [read_model(path) for path in output_directory.glob("sparse/*") if path.name.isdigit()]


def reconstruct_with_sift(directory: Path, capture: Capture, thread_count: int) -> tuple[int, list[SparseModel]]:
    with tempfile.TemporaryDirectory() as work_directory:
        Path(work_directory, "images").symlink_to((directory / "images").resolve())
        _, models = run_sift(Path(work_directory), {}, camera_model=capture.camera_model, thread_count=thread_count)
    return int(not models), models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--only", choices=["wam", "sift"])
    parser.add_argument("--names", nargs="+")
    parser.add_argument("--sift-threads", type=int, default=-1)
    arguments = parser.parse_args()
    pycolmap.logging.minloglevel = 3
    names = arguments.names or sorted(path.parent.name for path in arguments.directory.glob("*/capture.json"))
    if not names:
        parser.error(f"{arguments.directory} has no subdirectory with a capture.json")
    captures = {name: Capture.read(arguments.directory / name) for name in names}
    methods, results = [arguments.only] if arguments.only else ["wam", "sift"], []
    arguments.output.mkdir(parents=True, exist_ok=True)
    for (name, capture), method in itertools.product(captures.items(), methods):
        start_time = time.perf_counter()
        exit_code, models = (
            reconstruct_with_wam(arguments.directory / name, capture, arguments.output / name)
            if method == "wam"
            else reconstruct_with_sift(arguments.directory / name, capture, arguments.sift_threads)
        )
        result = {"capture": name, "method": method, "has_poses": bool(capture.poses)}
        results.append(
            result | {"seconds": time.perf_counter() - start_time} | score_models(capture, exit_code, models)
        )
        print(format_result(results[-1]), flush=True)
    for method, has_poses in itertools.product(methods, [True, False]):
        if verdicts := [row["verdict"] for row in results if (row["method"], row["has_poses"]) == (method, has_poses)]:
            counts = {verdict: verdicts.count(verdict) for verdict in VERDICTS}
            print(json.dumps({"summary": method, "has_poses": has_poses, "captures": len(verdicts), **counts}))


if __name__ == "__main__":
    main()
