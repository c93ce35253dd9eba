"""Measure the time and peak memory of each command from a cold start, and the time of warm API calls.

    python -m benchmarks.commands SCENE

SCENE has at least 11 overlapping images in `images/`. Its first two are resized and cropped to each of `SIZES`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageOps

import wamcli
from wamcli.io.discovery import find_images

SIZES = {"thumbnail": (160, 107), "vga": (640, 480), "24mp": (6000, 4000), "panorama": (12000, 1600)}
SCENE_IMAGE_COUNT, QUERY_INDEX = 11, 5
COMMANDS = [
    "--help",
    "weights",
    *(f"match {name}0.jpg {name}1.jpg" for name in SIZES),
    "match 24mp0.jpg 24mp1.jpg --size 2048",
    "match vga0.jpg vga1.jpg --plot plot.png",
    "inspect vga0.jpg vga1.jpg -o figures",
    "colmap-import scene",
    "colmap-import scene",  # A repeated command reuses the stored matches.
    "colmap-import scene --undistort",
    "localize scene",
    "localize scene",
]


def time_python_process(label: str, *arguments: str) -> None:
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    failure = f", exit code {os.waitstatus_to_exitcode(status)}" if status else ""
    print(f"{label}: {time.perf_counter() - start_time:.2f} s, {usage.ru_maxrss / 2**20:.2f} GiB{failure}", flush=True)


def time_call(label: str, function: Callable[..., object], *arguments: object) -> None:
    start_time = time.perf_counter()
    function(*arguments)
    print(f"{label}: {time.perf_counter() - start_time:.2f} s", flush=True)


def write_inputs(image_paths: list[Path]) -> None:
    """Write the pairs and `scene/` into the current directory."""
    for name, size in SIZES.items():
        for index in (0, 1):
            ImageOps.fit(Image.open(image_paths[index]), size).save(f"{name}{index}.jpg", quality=90)
    for index, path in enumerate(image_paths[:SCENE_IMAGE_COUNT]):
        directory = Path("scene", "queries" if index == QUERY_INDEX else "images")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / path.name)


def main(scene_directory: str) -> None:
    image_paths = find_images(Path(scene_directory).resolve() / "images")
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        write_inputs(image_paths)
        time_python_process("import torch", "-c", "import torch")
        for command in COMMANDS:
            time_python_process(f"wam {command}", "-m", "wamcli", *command.split())
        matcher = wamcli.Matcher()
        matcher.match("vga1.jpg", "vga0.jpg")
        for name in SIZES:
            time_call(f"Matcher.match, {name}", matcher.match, f"{name}0.jpg", f"{name}1.jpg")
        with wamcli.Localizer("scene") as localizer:
            time_call("Localizer.localize, a new image", localizer.localize, "vga0.jpg")


if __name__ == "__main__":
    main(*sys.argv[1:])
