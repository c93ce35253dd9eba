"""Localization errors, and recall at the thresholds of Aachen Day-Night."""

from collections.abc import Sequence

import numpy as np

from wamcli.colmap.model import compute_camera_centers
from wamcli.geometry import compute_rotation_error

PoseErrors = tuple[float, float]  # the position error in model units (meters in Aachen), and the rotation in degrees
RECALL_THRESHOLDS = ((0.25, 2), (0.5, 5), (5, 10))


def compute_localization_errors(estimate: np.ndarray, truth: np.ndarray) -> PoseErrors:
    """Compare two (3, 4) cam_from_world poses."""
    position_error = np.linalg.norm(compute_camera_centers(estimate) - compute_camera_centers(truth))
    return float(position_error), compute_rotation_error(estimate, truth)


def summarize_localization(errors: Sequence[PoseErrors | None]) -> dict[str, object]:
    """Return recalls in percent and median errors. None is a failed query, whose errors count as infinite."""
    values = np.array([query_errors or (np.inf, np.inf) for query_errors in errors])
    position, rotation = (float(median) if np.isfinite(median) else None for median in np.median(values, axis=0))
    return {
        "scored": len(errors),
        "recall": {
            f"{distance:g},{angle}": float(100 * (values <= (distance, angle)).all(1).mean())
            for distance, angle in RECALL_THRESHOLDS
        },
        "median_position_error": position,
        "median_rotation_error": rotation,
    }
