import cv2
import numpy as np
import pytest

from wamcli.evaluation.metrics import compute_auc, compute_pose_error


def test_compute_auc_equals_analytic_values():
    assert compute_auc([0, 0], 5) == 100
    assert compute_auc([5, 90], 5) == 0
    assert compute_auc([1, 3, 90, 90], 5) == pytest.approx(100 * (0.125 + 0.75 + 1.0) / 5)


def test_compute_pose_error_returns_larger_angle_and_ignores_translation_sign():
    truth = np.c_[np.eye(3), [1, 0, 0]]
    rotation = cv2.Rodrigues(np.radians([0, 3.0, 0]))[0]
    assert compute_pose_error(np.c_[rotation, [-2, 0, 0]], truth) == pytest.approx(3)
    assert compute_pose_error(np.c_[rotation, [1, 1, 0]], truth) == pytest.approx(45)
