"""Run one short GPU job: import a shard of training data, test the GPU code, and train.

    python -m scripts.gpu_run OUTPUT_DIRECTORY --pack pack/1 [--check] [--minutes 9] [--hold-rate]

It runs from a checkout without installation, and needs no pycolmap, PoseLib or HEIF plug-in. Images, depth maps and
the latest weights stay in a temporary directory, so later jobs on the same machine continue from them.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from scripts.packed_depth import unpack_depth
from wamcli.training.labels import load_labels
from wamcli.training.outputs import DEPTH_DIRECTORY_NAME

PROJECT_DIRECTORY = Path(__file__).parents[1]
HELD_OUT_PATH = PROJECT_DIRECTORY / "labels" / "held-out.txt"
BUNDLED_WEIGHTS_PATH = PROJECT_DIRECTORY / "weights" / "wam.safetensors"
STATE_DIRECTORY = Path(tempfile.gettempdir()) / "wam-turns"
IMAGE_DIRECTORY, LABEL_DIRECTORY, DEPTH_DIRECTORY = (STATE_DIRECTORY / name for name in ("photos", "labels", "depth"))
LATEST_WEIGHTS_PATH = STATE_DIRECTORY / "last.safetensors"


def build_module_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


def import_shard(shard_directory: Path) -> None:
    """Add the shard's images and depth maps, and the label files of all scenes that are now complete."""
    shutil.copytree(shard_directory / "photos", IMAGE_DIRECTORY, dirs_exist_ok=True)
    for directory in (LABEL_DIRECTORY, DEPTH_DIRECTORY):
        directory.mkdir(exist_ok=True)
    for path in (PROJECT_DIRECTORY / "labels").rglob("*.npz"):
        labels = load_labels(path)
        if all((IMAGE_DIRECTORY / name).exists() for name in labels.image_names):
            shutil.copy(path, LABEL_DIRECTORY)
    for path in (shard_directory / "depth").glob("*.npz"):
        np.save(DEPTH_DIRECTORY / path.stem, unpack_depth(path))


def run_device_checks(device: str) -> None:
    test_paths = ["tests/kernels", "tests/network/test_parity.py", "tests/matching"]
    for arguments in (
        ("pytest", "-q", "-k", f"{device} and not mamba", *test_paths),
        ("benchmarks.network", "--device", device),
        ("benchmarks.network", "--device", device, "--half"),
    ):
        subprocess.run(build_module_command(*arguments), cwd=PROJECT_DIRECTORY, check=True)


def run_training(output_directory: Path, initial_weights: Path, minutes: float, hold_rate: bool, device: str) -> None:
    """With `hold_rate`, schedule a much longer stage and stop it before the learning rate decays."""
    weights_path = output_directory / "wam.safetensors"
    (output_directory / DEPTH_DIRECTORY_NAME).symlink_to(DEPTH_DIRECTORY)
    hold_out_flags = [f"--hold-out={name}" for name in HELD_OUT_PATH.read_text().split()]
    command = build_module_command(
        "wamcli", "train", IMAGE_DIRECTORY, "--labels", LABEL_DIRECTORY, *hold_out_flags, "--from", initial_weights,
        "--device", device, "-o", weights_path, "--stage", f"large:{minutes * (10 if hold_rate else 1)}", "--json",
    )  # fmt: skip
    with subprocess.Popen(command, cwd=PROJECT_DIRECTORY, stdout=subprocess.PIPE, text=True) as process:
        for minute, line in enumerate(process.stdout or (), 1):  # The trainer prints a line after each minute's save.
            print(line, end="", flush=True)
            shutil.copy(weights_path, LATEST_WEIGHTS_PATH)
            if hold_rate and minute >= minutes:
                process.terminate()
                return
    sys.exit(process.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--pack", type=Path, required=True, help="a shard directory from scripts.gpu_pack")
    parser.add_argument("--check", action="store_true", help="run the GPU tests and time the network first")
    parser.add_argument("--minutes", type=float, default=0, help="training time")
    parser.add_argument("--hold-rate", action="store_true", help="leave the learning rate decay to a later job")
    parser.add_argument("--from", dest="weights", type=Path, help="default: the last job's weights, else the bundled")
    parser.add_argument("--device", default="cuda", help="cpu tests the whole job without a GPU")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    import_shard(arguments.pack)
    if arguments.check:
        run_device_checks(arguments.device)
    if arguments.minutes:
        default_weights = LATEST_WEIGHTS_PATH if LATEST_WEIGHTS_PATH.exists() else BUNDLED_WEIGHTS_PATH
        output_directory, initial_weights = arguments.output.resolve(), (arguments.weights or default_weights).resolve()
        run_training(output_directory, initial_weights, arguments.minutes, arguments.hold_rate, arguments.device)


if __name__ == "__main__":
    main()
