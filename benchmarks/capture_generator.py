"""Write the captures that `benchmarks.captures` reads.

    python -m benchmarks.capture_generator -o DIR [--cases DIR] [--scenes DIR] [--textures DIR]

Each input directory adds its own captures. The images keep the terms of their sources.
"""

import argparse
from pathlib import Path

from benchmarks.capture_photos import write_cases, write_scenes, write_variations
from benchmarks.capture_synthetic import write_synthetic_captures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--cases", type=Path, help="contains a subdirectory for each of capture_photos.CASES")
    parser.add_argument("--scenes", type=Path, help="the evaluation set's pose/")
    parser.add_argument("--textures", type=Path, help="the training set's photos/")
    arguments = parser.parse_args()
    if arguments.cases:
        write_cases(arguments.cases, arguments.output)
    if arguments.scenes:
        write_scenes(arguments.scenes, arguments.output)
        write_variations(arguments.scenes, arguments.output)
    if arguments.textures:
        write_synthetic_captures(arguments.textures, arguments.output)


if __name__ == "__main__":
    main()
