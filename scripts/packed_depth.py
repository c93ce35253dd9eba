"""Quantized depth maps at a fifth of their size. Shards include them, so that a GPU job does not run stereo."""

import io
from pathlib import Path

import cv2
import numpy as np

QUANTIZATION_STEPS = 1022  # Over a disparity range of 300 pixels, rounding moves a label by at most 0.15 pixels.


def pack_depth(inverse_depth: np.ndarray) -> bytes:
    """Return an .npz file with a 16-bit PNG, in which 0 means unknown."""
    is_known = np.isfinite(inverse_depth)
    values = inverse_depth[is_known]
    minimum, step = (values.min(), np.ptp(values) / QUANTIZATION_STEPS or 1) if len(values) else (0, 1)
    quantized = np.where(is_known, 1 + (inverse_depth - minimum) / step, 0).round().astype(np.uint16)
    np.savez(buffer := io.BytesIO(), png=cv2.imencode(".png", quantized)[1], scale=[minimum, step])
    return buffer.getvalue()


def unpack_depth(path: Path) -> np.ndarray:
    """Return float32 inverse depth; NaN if unknown."""
    with np.load(path) as stored:
        quantized, (minimum, step) = cv2.imdecode(stored["png"], cv2.IMREAD_ANYDEPTH), stored["scale"]
    return np.where(quantized > 0, minimum + (quantized - 1.0) * step, np.nan).astype(np.float32)
