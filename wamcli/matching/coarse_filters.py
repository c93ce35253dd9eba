"""Nearest-neighbor proposals between coarse cells, and the filters on them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from wamcli.kernels.precision import Precision
from wamcli.kernels.similarity import compute_selected_scores, find_nearest_neighbors
from wamcli.matching.options import FilterName


@dataclass(frozen=True)
class Proposals:
    """The union of the nearest neighbors in both directions, sorted by `indices0`, then `indices1`. All are (n,)."""

    indices0: np.ndarray
    indices1: np.ndarray
    confidence: np.ndarray
    is_mutual: np.ndarray


def propose_matches(
    descriptors0: Tensor, descriptors1: Tensor, no_match_score: float | None = None, precision: Precision = "float32"
) -> Proposals:
    """Find the nearest neighbors of (n, channels) descriptors by their dot products.

    The confidence is the reference's: the larger of the softmax values that proposed a pair. With a `no_match_score`
    it is the geometric mean of both softmaxes, each with that score as a dustbin.
    """
    count0, count1 = len(descriptors0), len(descriptors1)
    if not count0 or not count1:
        return Proposals(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32), np.zeros(0, bool))
    forward, backward = find_nearest_neighbors(
        descriptors0, descriptors1, precision if no_match_score else "float32", no_match_score or 0
    )
    rows = np.r_[np.arange(count0), backward.index.cpu().numpy()]
    columns = np.r_[forward.index.cpu().numpy(), np.arange(count1)]
    confidence = np.r_[forward.probability.cpu().numpy(), backward.probability.cpu().numpy()]
    if no_match_score is not None:
        scores = np.r_[
            compute_selected_scores(descriptors0, descriptors1, columns[:count0, None]),
            compute_selected_scores(descriptors1, descriptors0, rows[count0:, None]),
        ][:, 0]
        log_sums = np.logaddexp(scores - np.log(confidence), no_match_score)
        confidence = np.exp(scores - (log_sums[rows] + log_sums[count0 + columns]) / 2).clip(max=1)
    order = np.argsort(-confidence, kind="stable")
    _, unique_indices, counts = np.unique((rows * count1 + columns)[order], return_index=True, return_counts=True)
    kept = order[unique_indices]
    return Proposals(rows[kept], columns[kept], confidence[kept], counts == 2)


def apply_filter(proposals: Proposals, is_allowed: np.ndarray, name: FilterName) -> np.ndarray:
    """Return the ascending indices of the allowed proposals that pass the filter."""
    indices = np.flatnonzero(is_allowed & proposals.is_mutual if name == "mutual" else is_allowed)
    if name != "one-to-one":
        return indices
    ranked = indices[np.argsort(-proposals.confidence[indices], kind="stable")]
    used_cells0, used_cells1, kept = set(), set(), []
    for index, cell0, cell1 in zip(
        ranked, proposals.indices0[ranked].tolist(), proposals.indices1[ranked].tolist(), strict=True
    ):
        if cell0 not in used_cells0 and cell1 not in used_cells1:
            used_cells0.add(cell0)
            used_cells1.add(cell1)
            kept.append(index)
    return np.sort(np.array(kept, int))
