"""RootSIFT, as a baseline and as a source of pseudo-labels."""

import cv2
import numpy as np


def extract_root_sift(gray: np.ndarray, max_keypoints: int = 3000) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 2) keypoints and (n, 128) unit-length descriptors of a uint8 image."""
    sift = cv2.SIFT.create(nfeatures=max_keypoints, contrastThreshold=0.012, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(gray, None)
    if not keypoints:
        return np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32)
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32)
    return points, np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-6))


def match_by_ratio_test(descriptors0: np.ndarray, descriptors1: np.ndarray, max_ratio: float = 0.85) -> np.ndarray:
    """Return the (n, 2) indices of the mutual nearest neighbors that pass Lowe's ratio test."""
    if min(len(descriptors0), len(descriptors1)) < 2:
        return np.zeros((0, 2), np.uint32)
    scores = descriptors0 @ descriptors1.T
    rows, columns = np.arange(len(descriptors0)), scores.argmax(1)
    best_scores = scores[rows, columns]
    is_mutual = best_scores >= scores.max(0)[columns]
    scores[rows, columns] = -1
    is_match = is_mutual & (1 - best_scores < max_ratio**2 * (1 - scores.max(1)))
    return np.stack([rows[is_match], columns[is_match]], 1).astype(np.uint32)
