"""Pose errors against ground truth, and the area under a recall curve (AUC)."""

from collections.abc import Sequence

import numpy as np

from wamcli.geometry import compute_direction_error, compute_rotation_error


def compute_auc(errors: Sequence[float], threshold: float) -> float:
    """Return the area under the recall curve of `errors` from 0 to `threshold`, as a percentage of the maximum.

    Recall is interpolated linearly between the sorted errors, and is constant from the last one to `threshold`.
    """
    accepted_errors = np.sort([error for error in errors if error < threshold])
    recall = np.arange(len(accepted_errors) + 1) / len(errors)
    return float(100 * np.trapezoid(np.r_[recall, recall[-1]], np.r_[0, accepted_errors, threshold]) / threshold)


def compute_pose_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return the larger of the rotation and translation direction errors of 3x4 relative poses, in degrees.

    The sign of the translation is ignored.
    """
    angle = compute_direction_error(estimate, truth)
    return max(compute_rotation_error(estimate, truth), min(angle, 180 - angle))
