"""The in-memory cache of decoded training images."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from wamcli.io.images import read_image

MAX_LONG_SIDE_PIXELS = 800
MAX_CACHED_IMAGES = 4096  # at most 8 GB; about 3 GB for 640x480 images


@lru_cache(maxsize=MAX_CACHED_IMAGES)
def read_training_image(path: Path) -> np.ndarray:
    """Return upright RGB pixels, downscaled to `MAX_LONG_SIDE_PIXELS`. Labels use these pixel coordinates."""
    return read_image(path, MAX_LONG_SIDE_PIXELS).pixels
