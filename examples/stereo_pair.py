"""Write scikit-image's Middlebury stereo pair into a directory, as left.png and right.png.

python examples/stereo_pair.py DIR
"""

import sys
from pathlib import Path

from PIL import Image
from skimage.data import stereo_motorcycle


def main(output_directory: Path) -> None:
    output_directory.mkdir(exist_ok=True)
    left, right, _ = stereo_motorcycle()
    Image.fromarray(left).save(output_directory / "left.png")
    Image.fromarray(right).save(output_directory / "right.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
